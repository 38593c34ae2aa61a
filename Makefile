# onnxruntime, which `export` needs, has no build for a later Python.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
VENV_PYTHON := $(BIN)/python$(PYTHON_VERSION)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: install test test-all lint demo

install: .venv/installed

# --clear replaces an environment of another Python version.
$(VENV_PYTHON):
	$(if $(findstring Python $(PYTHON_VERSION).,$(shell $(PYTHON) --version 2>/dev/null)),,$(error \
	Python $(PYTHON_VERSION) is required and was not found as '$(PYTHON)'. Install it, for example \
	with 'uv python install $(PYTHON_VERSION)', or pass PYTHON=/path/to/python$(PYTHON_VERSION)))
	$(PYTHON) -m venv --clear .venv

# setup.py copies removed_apis.py into the environment.
.venv/installed: pyproject.toml setup.py swin_dense/compat/removed_apis.py $(VENV_PYTHON)
	$(BIN)/pip install -e ".[tensorboard,export,benchmark,dev]"
	touch $@

test: install
	$(PYTEST) -m "not slow"

test-all: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: install
	$(BIN)/swin-dense demo
