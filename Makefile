PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
EXAMPLE = examples/fashion_mnist
DATA = build/fashion_mnist

.PHONY: example test lint install install-dev

example: install $(DATA)/train_lmdb $(DATA)/test_lmdb
	$(BIN)/caffec compile $(EXAMPLE)/train_test.prototxt -o $(DATA)/net.plan
	$(BIN)/caffec run $(DATA)/net.plan train --solver $(EXAMPLE)/solver.prototxt

test: install-dev
	$(BIN)/pytest -n auto --dist worksteal $(PYTEST_FLAGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy caffec caffe
	$(BIN)/lint-imports

install: $(VENV)/installed
install-dev: $(VENV)/installed-dev

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[all,dev]'
	touch $@ $(VENV)/installed

$(DATA)/%_lmdb: | install
	mkdir -p $(DATA)
	$(BIN)/caffec convert_mnist_data $(EXAMPLE)/$*-images-idx3-ubyte.gz $(EXAMPLE)/$*-labels-idx1-ubyte.gz $@
