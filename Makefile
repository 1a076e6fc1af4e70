PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: app install lint test test-full

app: install
	$(BIN)/streamlit run app

install: $(VENV)/.has-app

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

# The tests that `make test` leaves out: browser, notebooks, pretrained models, whole suites.
test-full: $(VENV)/.has-test-full
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-app: EXTRAS :=
$(VENV)/.has-test: EXTRAS := [test]
$(VENV)/.has-test-full: EXTRAS := [test,test-full]
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e ".$(EXTRAS)"
	touch $@
