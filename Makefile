PYTHON ?= python3
NEWEST := 3.15
VENV := .venv
BIN := $(VENV)/bin
FRAMEWORKS := .venv-frameworks
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PIN := $(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-header --no-annotate
export FRAMEWORKS_VENV := $(FRAMEWORKS)

.PHONY: demo demo-batch test test-newest test-unit test-integration test-e2e soak chaos chaos-large test-network fuzz test-live lint format bench api release-files constraints

demo: $(VENV)/.base
	@$(BIN)/python examples/refunds.py
	@echo
	@echo "To see its steps: $(BIN)/papayya logs ITEM"
	@echo "To open Temporal's Web UI: $(BIN)/papayya dev"
	@echo "To talk to it yourself: $(BIN)/papayya chat examples/refunds.py"

demo-batch: $(VENV)/.base
	@mkdir -p build
	$(BIN)/papayya run examples/tickets.py --file examples/tickets.csv --out build/replies.jsonl
	@echo
	@echo "Every call returned, but a degraded item did not work. To see its steps: $(BIN)/papayya logs T-1023"
	@echo "To see what did not work, by cause: $(BIN)/papayya triage"
	@echo "To open the Web UI, run $(BIN)/papayya dev and follow the link above."

test: $(VENV)/.dev $(FRAMEWORKS)/.ready
	@$(BIN)/python -m compileall -q papayya
	$(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

# The same tests on the newest supported Python, in environments of their own.
test-newest: build/python-$(NEWEST)/bin/python
	$(MAKE) test PYTHON=$< VENV=build/venv-$(NEWEST) FRAMEWORKS=build/venv-frameworks-$(NEWEST)

test-unit: $(VENV)/.dev
	$(BIN)/pytest tests/unit --numprocesses 2 $(ARGS)

test-e2e: $(FRAMEWORKS)/.ready
test-integration test-e2e: test-%: $(VENV)/.dev
	@$(BIN)/python -m compileall -q papayya
	$(BIN)/pytest tests/$* --numprocesses 4 --dist worksteal $(ARGS)

soak: $(VENV)/.dev $(FRAMEWORKS)/.ready
	SOAK=1 $(BIN)/pytest -m 'soak or soak_only' $(ARGS)

chaos: $(VENV)/.dev
	CHAOS_ITEMS=$(or $(ITEMS),1000) CHAOS_SEED=$(or $(SEED),1) $(BIN)/pytest tests/e2e/chaos -rP --show-capture=stdout $(ARGS)

chaos-large: $(VENV)/.dev
	CHAOS_ROWS=$(or $(ROWS),98000) $(MAKE) chaos ITEMS=$(or $(ITEMS),2000) ARGS='-k postgres -s $(ARGS)'

# The test's servers and hosts get network namespaces of their own, so this needs Linux, root and iproute2.
test-network: $(VENV)/.dev
	PYTHONPATH=tests/support $(BIN)/python -c 'import servers; servers.postgres_programs(); servers.temporal_binary()'
	unshare --net sh -c 'ip link set lo up && exec "$$@"' sh $(BIN)/pytest -m network $(ARGS)

fuzz: $(VENV)/.fuzz
	PYTHONPATH=$(CURDIR)/tests/support $(BIN)/python tests/fuzz/fuzzing.py $(or $(FOR),60) $(ARGS)

test-live: $(VENV)/.live $(FRAMEWORKS)/.ready
	$(BIN)/pytest -m live $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# A benchmark that misses its target exits 1. The others still run.
BENCHMARKS := in_flight takeover actions scale reads large_file agent_size capture streams pacing sessions \
	search connections fleet speed
bench: $(VENV)/.live
	@missed=; for name in $(BENCHMARKS); do \
		echo "benchmarks/$$name.py"; $(BIN)/python benchmarks/$$name.py || missed="$$missed $$name"; \
	done; test -z "$$missed" || { echo "Failed or missed a target:$$missed" >&2; exit 1; }

api: $(VENV)/.dev
	$(BIN)/python tests/upgrades/surface.py

# Saves what this version writes, for every later one to open.
release-files: $(VENV)/.dev
	PYTHONPATH=tests/support $(BIN)/python tests/upgrades/saving.py

# Pins the newest versions that pyproject.toml allows, for each supported Python.
constraints: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(PIN) pyproject.toml --extra all --group dev --group live --group fuzz --output-file constraints.txt
	$(PIN) pyproject.toml --group frameworks --output-file tests/e2e/frameworks/constraints.txt

# The tests are bound by CPU, and conda-forge's Python is compiled with optimisations that pyenv's lacks.
build/python-%/bin/python:
	@conda=$$(command -v micromamba || command -v mamba || command -v conda) || \
		{ echo "Python $* comes from conda-forge. Install micromamba, mamba or conda." >&2; exit 1; }; \
	"$$conda" create --prefix "$(CURDIR)/build/python-$*" --yes --quiet --override-channels \
		--channel conda-forge python=$* > /dev/null

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "papayya needs Python 3.11 or newer: make PYTHON=python3.12")'
	@$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing papayya into $(VENV) ..."
	@$(INSTALL) --editable '.[all]'
	@touch $@

# The tools and the other frameworks are large, and uv installs them in a fraction of pip's time.
$(VENV)/.dev $(VENV)/.live $(VENV)/.fuzz: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing papayya and its tools into $(VENV) ..."
	@$(INSTALL) uv
	@$(BIN)/uv pip install --quiet --python $(VENV) --constraint constraints.txt --compile-bytecode \
		--editable '.[all]' --group dev --group $*
	@touch $(VENV)/.base $@

$(FRAMEWORKS)/.ready: $(VENV)/.dev tests/e2e/frameworks/constraints.txt
	@$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(FRAMEWORKS)
	@$(BIN)/uv pip install --quiet --python $(FRAMEWORKS) --constraint tests/e2e/frameworks/constraints.txt \
		--editable . --group frameworks
	@touch $@
