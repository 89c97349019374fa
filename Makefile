PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
SOURCES := $(shell find bundle sgunet_plugin nnunet_trainers -type f -not -path '*/__pycache__/*')
export PATH := $(BIN):$(PATH):/usr/sbin

.PHONY: install demo test test-full test-install lint

install: $(VENV)/.project

# DATA= trains on your nnU-Net raw dataset. SCAN= segments your scan: with that model, or else with the shipped one.
demo: install
	$(BIN)/python examples/demo.py $(if $(DATA),--data "$(DATA)") $(if $(SCAN),--scan "$(SCAN)")

test: lint
	$(BIN)/pytest -m "not full and not install"

# Set SGUNET_DATA for the tests on real scans. Tests whose program is missing skip, and say so.
test-full: lint
	$(BIN)/pytest -rs -m "not install"

# Installs the last commit as users would, from a wheel and from a git URL, into clean environments.
test-install: install
	$(BIN)/pytest -rs -m install

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.dependencies: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet ".[train,test]"
	touch $@

# Not editable, since that would leave out the .pth file through which nnU-Net finds our trainers.
$(VENV)/.project: $(VENV)/.dependencies $(SOURCES)
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --force-reinstall .
	touch $@
