PYTHON ?= python3
BIN := .venv/bin
PEERS := benchmarks/.peers
SLOW := $(BIN)/pytest --nbmake -m slow -n 2

.PHONY: demo notebooks test-fast test test-slow lint docs pictures format benchmark

demo: .venv/installed  ## train on a built-in synthetic market
	$(BIN)/btprep train --algorithm ppo

notebooks: .venv/installed-notebooks  ## open the notebooks in JupyterLab
	$(BIN)/jupyter lab notebooks

test-fast: .venv/installed-dev  ## some tests of every package, and one small agent from training to backtest
	$(BIN)/pytest @tests/fast.txt -n 2 --dist loadgroup --no-loadscope-reorder

test: .venv/installed-dev lint docs  ## linters, the manual's site, tests and the main notebooks
	$(BIN)/pytest --nbmake -n 2 --dist loadgroup --no-loadscope-reorder

# In three parts, since TensorFlow never frees compiled code, and Linux limits the memory maps of a process.
test-slow: .venv/installed-dev  ## full-size checks of learning, memory and installing
	$(SLOW) tests/layers
	$(SLOW) $(filter-out tests/layers/ %__pycache__/,$(wildcard tests/*/))
	$(SLOW) $(wildcard tests/test_*.py) notebooks

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/installed-dev  ## the manual as a site, in site/; a broken link fails it
	$(BIN)/mkdocs build

pictures: .venv/installed-dev  ## run the tutorial, and draw docs/pictures/ again; the report's needs Chromium
	$(BIN)/python docs/scripts/pictures.py

format: .venv/installed-dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

benchmark: .venv/installed-dev $(PEERS)/installed
	$(BIN)/pip install --quiet lightgbm
	$(BIN)/python benchmarks/training.py $(PEERS)/bin/python
	$(BIN)/python benchmarks/faint_edges.py
	$(BIN)/python benchmarks/faint_edges.py --deep
	$(BIN)/python benchmarks/own_encoders.py
	$(BIN)/python benchmarks/assets.py
	$(BIN)/python benchmarks/starting.py
	$(BIN)/python benchmarks/research.py $(PEERS)/bin/python
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks.models --paths
	$(BIN)/python benchmarks/layers.py
	$(BIN)/python benchmarks/forecaster.py
	$(BIN)/python benchmarks/reading.py
	$(BIN)/python benchmarks/environments.py $(PEERS)/bin/python
	$(BIN)/python benchmarks/sb3_learns.py $(PEERS)/bin/python
	$(BIN)/python benchmarks/replay.py
	$(BIN)/python benchmarks/workers.py
	$(BIN)/python benchmarks/gym_workers.py
	$(BIN)/python benchmarks/timers.py
	$(BIN)/python benchmarks/live.py
	$(BIN)/python benchmarks/sweeps.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("btprep needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/installed-dev: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@ .venv/installed

.venv/installed-notebooks: .venv/installed
	$(BIN)/pip install --quiet jupyterlab arch
	touch $@

$(PEERS)/installed:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet torch==2.13.0
	$(PEERS)/bin/pip install --quiet sb3-contrib gym-trading-env jax optax polars vectorbt
	touch $@
