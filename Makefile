PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test

install: .venv/installed

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python scripts/install_kenlm.py
	touch $@

demo: install
	$(BIN)/treephrase run examples/sample.en examples/sample.es --source-lang en --target-lang es -o demo
	echo "The Commission must protect the rights of workers." | $(BIN)/treephrase translate --raw -q -f demo/rewriting-model/moses.ini

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist loadfile
