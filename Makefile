PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: setup demo test lint interop

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/quantkit quantize $(MODEL) -o smol-int4
	$(BIN)/quantkit generate smol-int4 "Why is the sky blue?" --backend cpu
	$(BIN)/quantkit eval smol-int4 --against $(MODEL)

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

interop: setup
	$(BIN)/pytest interop --verbose
