# The first interpreter that is new enough.
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
BIN := .venv/bin
PROTOC := $(BIN)/python -m grpc_tools.protoc -I proto --plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy
PIN := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate

.PHONY: demo test mutants lint contracts proto pin bench bench-waiting bench-fairness bench-gateway bench-harness drills drill-serving

demo: .venv/ready
	$(BIN)/surerun demo $(ARGS)

# Much of the suite waits for leases and restarts, so it gains from more workers than cores.
test: .venv/ready
	$(BIN)/pytest --numprocesses 4 --dist loadgroup $(ARGS)

mutants: .venv/ready
	$(BIN)/python -m harness.mutants $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy apps/support/backend.py apps/support/billing.py
	$(BIN)/lint-imports

contracts: .venv/ready
	bash .ci/contracts

drills: .venv/ready
	mkdir -p .build/drills
	cd .build/drills && failed= && \
	for drill in $$(../../$(BIN)/python -c 'from surerun_harness.drills import DRILLS; print(*sorted({*DRILLS} - {"P16"}))' || echo '?'); do \
		for profile in '' --kafka; do \
			../../$(BIN)/surerun drill "$$drill" $$profile || failed="$$failed $$drill$$profile"; \
		done; \
	done; \
	test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

drill-serving: .venv/ready
	mkdir -p .build/drills
	cd .build/drills && ../../$(BIN)/surerun drill P16 $(ARGS)

bench: .venv/ready
	$(BIN)/python -m benchmarks.agent_loop $(ARGS)

bench-gateway: .venv/ready
	$(BIN)/python -m benchmarks.gateway $(ARGS)

bench-harness: .venv/ready
	$(BIN)/python -m benchmarks.harness $(ARGS)

bench-waiting bench-fairness: .venv/ready
	$(BIN)/python -m benchmarks.$(@:bench-%=%) $(ARGS)

proto: .venv/ready
	$(PROTOC) --python_out=sdk --mypy_out=quiet:sdk proto/surerun/v1/*.proto
	$(PROTOC) --python_out=kernel --mypy_out=quiet:kernel proto/surerun_internal/v1/*.proto

pin: .venv/ready
	$(PIN) pyproject.toml --group dev --output-file requirements/dev.txt
	$(PIN) --group bench --output-file requirements/bench.txt
	$(PIN) --group bench-inspect --output-file requirements/bench-inspect.txt

.venv/ready: pyproject.toml requirements/dev.txt
	@test -n "$(PYTHON)" || { echo "Surerun needs Python 3.11 or newer. Install it, or pass PYTHON=PATH to make."; exit 1; }
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet $$(grep -o '^uv==[^ ]*' requirements/dev.txt); }
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --require-hashes -r requirements/dev.txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation --editable .
	$(BIN)/python -m compileall -q cli harness kernel sdk services
	touch $@
