PYTHON ?= python3
BIN := .venv/bin
PROTOC := $(BIN)/python -m grpc_tools.protoc -I proto --plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy
PIN := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate

.PHONY: demo test lint proto pin bench drills

demo: .venv/ready
	$(BIN)/surerun demo $(ARGS)

test: .venv/ready
	$(BIN)/pytest $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready
	$(BIN)/python -m benchmarks.agent_loop $(ARGS)

proto: .venv/ready
	$(PROTOC) --python_out=sdk --mypy_out=quiet:sdk proto/surerun/v1/*.proto
	$(PROTOC) --python_out=kernel --mypy_out=quiet:kernel proto/surerun_internal/v1/*.proto

pin: .venv/ready
	$(PIN) pyproject.toml --group dev --output-file requirements/dev.txt
	$(PIN) --group bench --output-file requirements/bench.txt

.venv/ready: pyproject.toml requirements/dev.txt
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --require-hashes -r requirements/dev.txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation --editable .
	touch $@
