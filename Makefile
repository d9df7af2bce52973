PYTHON ?= python3
BIN := .venv/bin
PROTOC := .venv-protoc/bin
STUBS ?= client

.PHONY: demo test test-slow test-gpu lint format protos

demo: .venv/installed  ## Start a router and a shard, stream a few answers and exit. MODEL=... picks the model.
	@$(BIN)/python -m demo.show $(if $(MODEL),--model '$(MODEL)')

test: .venv/installed-dev .venv-protoc/installed  ## Everything that runs without a GPU.
	$(BIN)/pytest -n 2 --dist loadfile -m 'not gpu and not slow'

test-slow: .venv/installed-dev  ## Splits over 4 and 8 ranks, and the long fault run.
	$(BIN)/pytest -m slow

test-gpu: .venv/installed-dev  ## The compiled kernels, and the whole stack on them.
	$(BIN)/pytest tests/kernels tests/engine/test_on_each_device.py tests/gpu

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/buf lint protos

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

protos: .venv-protoc/installed  ## Regenerate the committed stubs.
	PATH="$(abspath $(PROTOC)):$$PATH" python -m grpc_tools.protoc -I protos protos/demask/v1/*.proto \
		--python_out=$(STUBS) --grpc_python_out=$(STUBS) --mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS)

.venv/installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	@echo "Installing demask and PyTorch into .venv; the first time takes a few minutes."
	$(BIN)/pip install --quiet torch==2.13.0 --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv-protoc/installed: protos/requirements.txt
	$(PYTHON) -m venv .venv-protoc
	$(PROTOC)/pip install --quiet -r $<
	touch $@
