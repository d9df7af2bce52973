KUBERNETES := .tools/kubernetes

.PHONY: test-deploy

test-deploy: .venv/installed-dev .venv/installed-deploy $(KUBERNETES)/installed  ## The manifests and the Dockerfiles.
	$(BIN)/pytest tests/deploy

.venv/installed-deploy: tests/deploy/requirements.txt .venv/installed-dev
	$(BIN)/pip install --quiet -r $<
	touch $@

$(KUBERNETES)/installed: deploy/Makefile.inc
	@command -v micromamba >/dev/null || { \
		echo "make test-deploy needs micromamba on the PATH, to install kubectl, kube-apiserver and etcd." >&2; exit 1; }
	rm -rf $(KUBERNETES)
	mkdir -p .tools
	echo '*' >.tools/.gitignore
	micromamba create --quiet --yes --prefix $(abspath $(KUBERNETES)) --override-channels --channel conda-forge \
		kubernetes-server=1.34 kubernetes-client=1.34 etcd
	touch $@
