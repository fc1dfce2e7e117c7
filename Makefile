PYTHON ?= python3
BIN = .venv/bin
# The folder that holds the benchmark sets; only `model-cards` reads it.
DATA ?= data
IN_PARALLEL = --numprocesses 2 --dist loadfile

.PHONY: demo test test-oldest test-install model-cards

demo: .venv/installed
	$(BIN)/accelerate launch examples/train.py
	$(BIN)/python examples/predict.py

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest $(IN_PARALLEL)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Every dependency at the lower bound that pyproject.toml gives it.
test-oldest:
	$(PYTHON) -m venv --clear build/oldest
	sed -n 's/^    "\(.*\)>=\([0-9.]*\).*",$$/\1==\2/p' pyproject.toml > build/oldest/constraints.txt
	build/oldest/bin/pip install --quiet --constraint build/oldest/constraints.txt --editable '.[dev]'
	build/oldest/bin/pytest $(IN_PARALLEL)

test-install: .venv/installed
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
	PYTHON=$(PYTHON) sh tests/install.sh "$(CURDIR)"/dist/*.whl
	PYTHON=$(PYTHON) sh tests/install.sh "git+file://$(CURDIR)"

EUROSAT = $(BIN)/peft-empl train --dataset $(DATA)/eurosat --shots 16

model-cards: .venv/installed
	$(BIN)/peft-empl train --output_dir runs/cards/digits
	$(EUROSAT) --output_dir runs/cards/eurosat
	$(EUROSAT) --output_dir runs/cards/eurosat-first-half --classes \
		annual_crop_land forest herbaceous_vegetation_land highway_or_road industrial_buildings
	$(EUROSAT) --output_dir runs/cards/eurosat-second-half --classes \
		pasture_land permanent_crop_land residential_buildings river sea_or_lake
	$(BIN)/peft-empl compose runs/cards/eurosat-*-half --output_dir runs/cards/eurosat-composite
	$(BIN)/peft-empl train --dataset $(DATA)/voc2007 --output_dir runs/cards/voc-tags
	$(BIN)/peft-empl train --dataset $(DATA)/fashion --label_column attribute object --output_dir runs/cards/fashion-product
	mkdir -p model_cards
	for folder in runs/cards/*; do cp $$folder/README.md model_cards/$$(basename $$folder).md; done
