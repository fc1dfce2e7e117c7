PYTHON ?= python3
BIN = .venv/bin
DATA ?= ../shared/data

.PHONY: demo test test-oldest model-cards

demo: .venv/installed
	$(BIN)/accelerate launch examples/train.py
	$(BIN)/python examples/predict.py

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest
