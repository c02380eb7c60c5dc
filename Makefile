PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest
BARE := .venv-bare

# pip compiles nothing, so Python must keep the bytecode of what the tests import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest test-bare test-gpu

demo: .venv/.core
	$(BIN)/plait demo

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist worksteal --durations 5

# The core tests on the lowest version of each dependency that pyproject.toml allows. constraints.txt decides torch.
test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/pytest -n 2 --dist worksteal -m "not newest"

# The core tests where torch is not installed.
test-bare: $(BARE)/.ready
	$(BARE)/bin/pytest -n 2 --dist worksteal -m "not newest"

# With the machine's own Python, which must have torch, transformers and plait's dependencies. It needs no network.
test-gpu:
	PYTHONPATH=src HF_HUB_OFFLINE=1 $(PYTHON) benchmarks/gpu.py

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/.dev: .venv/.core constraints.txt
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[torch,dask,fast,dev]'
	touch $@

$(OLDEST)/.ready: pyproject.toml constraints.txt Makefile
	$(PYTHON) -m venv $(OLDEST)
	grep -oE '"[a-z0-9]+(\[[a-z]+\])?>=[0-9.]+' pyproject.toml | grep -v torch | sed -E 's/"|\[.*\]//g; s/>=/==/' > $(OLDEST)/lowest.txt
	$(OLDEST)/bin/pip install --quiet --no-compile --constraint constraints.txt --constraint $(OLDEST)/lowest.txt \
		--editable '.[torch,dask]' accelerate pytest pytest-xdist
	touch $@

$(BARE)/.ready: pyproject.toml
	$(PYTHON) -m venv $(BARE)
	$(BARE)/bin/pip install --quiet --no-compile --editable . pytest pytest-xdist
	touch $@
