PYTHON ?= python3
BIN := .venv/bin

ifeq ($(wildcard /etc/nv_tegra_release),)
INSTALL := $(BIN)/pip install --quiet torch==2.13.0
else
# On a Jetson, only JetPack's own PyTorch can use the GPU, so it must stay.
VENV_OPTIONS := --system-site-packages
EXTRAS := [cuda,onnx,ros]
INSTALL := PATH="$(CURDIR)/$(BIN):$$PATH" sh jetson_docker/install.sh --quiet
endif

.PHONY: demo test lint

demo: .venv/.runtime
	$(BIN)/spacecache demo --out out/demo --overwrite

test: .venv/.dev
	$(BIN)/pytest -q

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tools
	PYTHONPATH=src $(BIN)/lint-imports

.venv/.runtime: setup.cfg
	$(PYTHON) -m venv $(VENV_OPTIONS) .venv
	$(INSTALL) --editable ".$(EXTRAS)"
	touch $@

.venv/.dev: .venv/.runtime
	$(INSTALL) --editable ".[dev]"
	touch $@
