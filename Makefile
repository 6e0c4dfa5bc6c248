BIN := .venv/bin

.PHONY: demo test test-libraries bench gpu-check picture

demo: .venv/has-demo
	$(BIN)/opweld demo

test: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n auto

test-libraries: .venv/has-libraries
	$(BIN)/pytest -q tests/libraries

bench: .venv/has-bench
	$(BIN)/python benchmarks/race.py $(WORKLOADS)

gpu-check: .venv/has-test .venv/has-bench
	$(BIN)/python benchmarks/gpu_check.py $(WORKLOADS)

picture: .venv/has-demo
	mkdir -p build
	$(BIN)/python examples/profile_page.py build/profile.html
	chromium --headless --disable-gpu --disable-background-networking --disable-component-update \
		$$([ $$(id -u) = 0 ] && echo --no-sandbox) --user-data-dir=build/browser \
		--hide-scrollbars --disable-lcd-text --window-size=1280,945 --screenshot=docs/profile.png build/profile.html

.venv/has-%: pyproject.toml constraints.txt
	python3 -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
