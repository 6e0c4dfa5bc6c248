BIN := .venv/bin

.PHONY: demo test bench

demo: .venv/has-demo
	$(BIN)/opweld demo

test: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n auto

bench: .venv/has-bench
	$(BIN)/python benchmarks/race.py $(WORKLOADS)

.venv/has-%: pyproject.toml constraints.txt
	python3 -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
