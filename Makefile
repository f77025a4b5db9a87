PYTHON ?= python3
BIN := .venv/bin
NEWEST ?= .venv/newest
# Many rank processes import the same modules, which should be compiled once.
unexport PYTHONDONTWRITEBYTECODE
unexport PYTHON

.PHONY: demo test test-all newest gpu bench lab

demo: .venv/demo.installed
	$(BIN)/python examples/digits.py

test newest: PYTEST_FLAGS = --quick
test test-all: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(PYTEST_FLAGS)

# No pins apply here, and each run upgrades the whole environment.
newest: | $(NEWEST)/bin/uv
	$(NEWEST)/bin/uv pip install --quiet --python $(NEWEST)/bin/python --upgrade --editable ".[test]"
	$(NEWEST)/bin/uv pip freeze --quiet --python $(NEWEST)/bin/python --exclude-editable
	$(NEWEST)/bin/pytest --numprocesses 2 --dist loadfile $(PYTEST_FLAGS)

# A Python that has torch is used as it is, since its machine may have no network.
gpu:
	@if $(PYTHON) -c "import torch" 2>/dev/null; then $(PYTHON) tests/gpu/run.py $(GROUP); \
	else $(MAKE) --silent .venv/test.installed && $(BIN)/python tests/gpu/run.py $(GROUP); fi

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks.correctness
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.speed --nprocs 1 --workloads small --rounds 100 --contenders plain funcshard-autograd funcshard
	$(BIN)/python -m benchmarks.trainer
	$(BIN)/python -m benchmarks.trainer --accumulate 2
	$(BIN)/python -m benchmarks.strategy
	$(BIN)/python -m benchmarks.strategy --accumulate 2
	$(BIN)/python -m benchmarks.switches
	$(BIN)/python -m benchmarks.host
	$(BIN)/python -m benchmarks.replay
	$(BIN)/python -m benchmarks.clusters
	$(BIN)/python -m benchmarks.overlap
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.budget
	$(BIN)/python -m benchmarks.context
	$(BIN)/python -m benchmarks.large
	$(BIN)/python -m benchmarks.leaves
	$(BIN)/python -m benchmarks.checkpoint
	$(BIN)/python -m benchmarks.one_gpu
	$(BIN)/python -m benchmarks.gpu_budget

lab: .venv/lab.installed
	$(BIN)/jupyter lab notebooks $(LAB_FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(NEWEST)/bin/uv:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet uv

# Of the installed modules, only those that are imported need compiling.
.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[$*]"
	touch $@
