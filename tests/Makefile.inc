# Tests that need heavy installs or the git history. Missing Debian packages are installed with apt-get, which needs root.

GRPCURL := .tools/grpcurl
OTEL_TUI := .tools/otel-tui
PREFILL_TESTS ?= not long
CPP_PACKAGES := g++ pkgconf libgrpc++-dev libprotobuf-dev protobuf-compiler protobuf-compiler-grpc
APT_INSTALL := apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends

.PHONY: test-browser test-monitoring test-prefill test-clients test-compat test-faults test-hosts test-languages test-installs test-lm-eval

test-browser: .venv/installed-dev .venv/installed-browser  ## The playground in headless Chromium.
	command -v "$${CHROMIUM:-chromium}" >/dev/null || { $(APT_INSTALL) chromium fonts-dejavu-core; }
	$(BIN)/pytest tests/browser

test-monitoring: .venv/installed-dev .venv/installed-monitoring $(OTEL_TUI)/bin/otel-tui  ## Prometheus, the dashboard, the alerts and traces.
	command -v promtool >/dev/null || { $(APT_INSTALL) prometheus; }
	PATH="$(abspath $(OTEL_TUI))/bin:$$PATH" $(BIN)/pytest tests/monitoring

test-prefill: .venv/installed-dev .venv/installed-prefill  ## Prefill shards, over real NIXL.
	$(BIN)/pytest tests/prefill -m '$(PREFILL_TESTS)'

test-clients: .venv/installed-dev .venv-clients/installed  ## Agent frameworks and guidellm, in an environment of their own.
	$(BIN)/pytest tests/clients

test-compat: .venv/installed-dev  ## Today's code against each release. It needs the git history.
	command -v git >/dev/null || { $(APT_INSTALL) git; }
	$(BIN)/pytest tests/compat

test-faults: .venv/installed-dev  ## 10,000 streams through an upgrade and many faults. It needs the git history.
	command -v git >/dev/null || { $(APT_INSTALL) git; }
	$(BIN)/pytest tests/faults

test-hosts: .venv/installed-dev  ## A shard over two network namespaces, with hosts that die and a link that is cut.
	command -v ip >/dev/null || { $(APT_INSTALL) iproute2; }
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/pytest tests/hosts'

test-languages: .venv/installed-dev $(GRPCURL)/bin/grpcurl  ## The commands of examples/README.md, on a live server.
	dpkg -s $(CPP_PACKAGES) >/dev/null 2>&1 || { $(APT_INSTALL) $(CPP_PACKAGES); }
	command -v npm >/dev/null || { $(APT_INSTALL) nodejs npm; }
	PATH="$(abspath $(GRPCURL))/bin:$$PATH" $(BIN)/pytest tests/languages

test-installs: .venv/installed-dev  ## The wheel, a git URL, the client alone and the oldest dependencies, each in a clean environment.
	command -v git >/dev/null || { $(APT_INSTALL) git; }
	$(BIN)/pytest -n 2 --dist loadfile --durations=3 tests/installs

test-lm-eval: .venv/installed-dev .venv-lm-eval/installed  ## lm-eval on the demo model and on SmolLM2, which it downloads.
	$(BIN)/pytest tests/lm_eval

.venv/installed-browser .venv/installed-monitoring .venv/installed-prefill: .venv/installed-%: tests/%/requirements.txt .venv/installed-dev
	$(BIN)/pip install --quiet -r $<
	touch $@

.venv-lm-eval/installed: tests/lm_eval/requirements.txt
	$(PYTHON) -m venv .venv-lm-eval
	.venv-lm-eval/bin/pip install --quiet -r $<
	touch $@

.venv-clients/installed: tests/clients/requirements.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet -r $<
	touch $@

$(GRPCURL)/bin/grpcurl:
	micromamba create --yes --quiet --prefix $(abspath $(GRPCURL)) --channel conda-forge grpcurl

$(OTEL_TUI)/bin/otel-tui:
	micromamba create --yes --quiet --prefix $(abspath $(OTEL_TUI)) --channel conda-forge otel-tui=0.7
