PYTHON ?= python3
BIN = .venv/bin

.PHONY: run compare test lint

run: .venv/core
	$(BIN)/python graphopd.py --env alfworld --preset laptop

compare: .venv/core
	$(BIN)/python -m lab compare "GRPO: grpo.py" "GraphOPD: graphopd.py" "SMRC-SD: smrc_sd.py" "UniOPSD: uniopsd.py" --env workshop --preset laptop --out runs/compare
	$(BIN)/python -m lab report runs/compare/arms/*/seed0 --out runs/compare/credit.html

test: .venv/dev
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/core: requirements-core.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements-core.txt
	touch $@

.venv/dev: .venv/core requirements.txt requirements-dev.txt
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@
