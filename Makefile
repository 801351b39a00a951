PYTHON_VERSION = $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
SEED ?= 1
SEEDS ?= 500
BIN = .venv/bin

.PHONY: install demo test test-all lint stack judge judge-drains hostile kueue chaos churn bench lock

install: .venv/installed
	@$(BIN)/python -m compileall -q pipeline agents

.venv/installed: pyproject.toml requirements.lock
	@$(PYTHON) -c '' 2>/dev/null || { echo "fleetscale needs Python $(PYTHON_VERSION); install it, or set PYTHON"; exit 1; }
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -q -c requirements.lock -e '.[aws,parquet]'
	@touch $@

.venv/dev: .venv/installed
	$(BIN)/pip install -q -c requirements.lock -e '.[dev]'
	@touch $@

# Quix Streams pins other versions of our libraries, so it gets an environment of its own.
.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q quixstreams==3.28.1 zstandard
	@touch $@

demo: install
	@$(BIN)/fleetscale demo

test: install .venv/dev
	$(BIN)/pytest -q -m 'not slow'

test-all: install .venv/dev
	$(BIN)/pytest -q

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

stack: install .venv/dev
	$(BIN)/python -m tests.stack

judge: install .venv/dev
	$(BIN)/python -m tests.judge $(SEED) 200

judge-drains: install .venv/dev
	$(BIN)/python -m tests.judge $(SEED) 200 --drains

hostile: install .venv/dev
	$(BIN)/python -m tests.hostile $(SEED) $(SEEDS)

kueue: install .venv/dev
	$(BIN)/python -m tests.kueue $(SEED) 200

chaos: install .venv/dev
	$(BIN)/python -m tests.chaos faults $(SEED) 200

churn: install .venv/dev
	$(BIN)/python -m tests.chaos churn $(SEED) 20

bench: install .venv/dev .venv-peers/installed
	$(BIN)/python -m tests.bench $(SEED) $(PARTS)

lock: .venv/dev
	$(BIN)/pip install -q uv
	$(BIN)/uv pip compile -q pyproject.toml --all-extras --universal --upgrade --python-version $(PYTHON_VERSION) --no-header --no-annotate -o requirements.lock
