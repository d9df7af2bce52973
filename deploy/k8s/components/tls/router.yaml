apiVersion: apps/v1
kind: Deployment
metadata:
  name: demask-router
spec:
  template:
    spec:
      containers:
        - name: router
          volumeMounts:
            - {name: tls, mountPath: /etc/demask/tls, readOnly: true}
            - {name: api-keys, mountPath: /etc/demask/api-keys, readOnly: true}
            - {name: internal-tls, mountPath: /etc/demask/internal-tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: demask-tls}
        - name: api-keys
          secret: {secretName: demask-api-keys}
        - name: internal-tls
          secret: {secretName: demask-internal-tls}
