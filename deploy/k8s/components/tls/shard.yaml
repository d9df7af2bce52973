apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: demask-shard
spec:
  template:
    spec:
      containers:
        - name: shard
          volumeMounts:
            - {name: internal-tls, mountPath: /etc/demask/internal-tls, readOnly: true}
      volumes:
        - name: internal-tls
          secret: {secretName: demask-internal-tls}
