PYTHON ?= python3
BIN := .venv/bin
PROTOC := .venv-protoc/bin
STUBS ?= client
WRITE_STUBS = PATH="$(abspath $(PROTOC)):$$PATH" python -m grpc_tools.protoc -I protos protos/demask/v1/*.proto \
	--python_out=$(STUBS) --grpc_python_out=$(STUBS) --mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS)

.PHONY: demo test test-slow test-long test-gpu test-sglang lint format protos stubs

demo: .venv/installed  ## Start a router and a shard, stream a few answers and exit. MODEL=... picks the model.
	@$(BIN)/python -m demo.show $(if $(MODEL),--model '$(MODEL)')

test: .venv/installed-dev .venv-protoc/installed  ## The quick tests that need no GPU.
	$(BIN)/pytest -n 2 --dist loadfile -m 'not gpu and not slow and not long'

test-slow: .venv/installed-dev  ## Failover, updates, and other tests that start many servers or wait for timeouts.
	$(BIN)/pytest -n 2 --dist loadfile -m 'slow and not long and not gpu'

test-long: .venv/installed-dev  ## Wide splits, large random samples and whole models in Triton's interpreter.
	$(BIN)/pytest -n 2 --timeout 1500 -m 'long and not gpu'

test-gpu: .venv/installed-dev  ## The compiled kernels, and the whole stack on them.
	$(BIN)/pytest tests/kernels tests/engine/test_on_each_device.py tests/engine/test_segments.py \
		tests/sampling/test_steering.py tests/gpu \
		tests/models/test_gemma.py::test_logits_match_the_stored_ones_with_and_without_self_conditioning
	$(BIN)/pytest -m gpu tests/training tests/verifying
	$(MAKE) test-prefill PREFILL_TESTS=gpu

test-sglang: .venv/installed-dev .venv-sglang/installed  ## Real SGLang on CPU, in an environment of its own.
	$(BIN)/pytest tests/sglang_engine

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/buf lint protos

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

protos: .venv-protoc/installed  ## Regenerate all that follows from Settings, and then the committed stubs.
	PYTHONPATH=common $(PROTOC)/python protos/write_settings.py
	$(WRITE_STUBS)

stubs: .venv-protoc/installed  ## Only the stubs. STUBS=... picks their folder.
	$(WRITE_STUBS)

.venv/installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	@echo "Installing demask and PyTorch into .venv; the first time takes a few minutes."
	$(BIN)/pip install --quiet torch==2.13.0 --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	@# The tests start hundreds of processes, and where Python writes no bytecode each would compile all this.
	$(BIN)/python -m compileall -q client common launcher router shard
	touch $@

.venv-protoc/installed: protos/requirements.txt
	$(PYTHON) -m venv .venv-protoc
	$(PROTOC)/pip install --quiet -r $<
	touch $@

.venv-sglang/installed: pyproject.toml tests/sglang_engine/requirements.txt
	$(PYTHON) -m venv .venv-sglang
	.venv-sglang/bin/pip install --quiet -r tests/sglang_engine/requirements.txt --editable .
	.venv-sglang/bin/pip install --quiet --no-deps sglang==1.0.1 xgrammar==0.2.9 apache-tvm-ffi==0.1.11
	touch $@

include deploy/Makefile.inc tests/Makefile.inc
