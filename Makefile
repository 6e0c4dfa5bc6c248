BIN := .venv/bin
ARM := .venvs/aarch64
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
QEMU ?= qemu-aarch64 -cpu neoverse-n1

.PHONY: demo test test-libraries test-versions test-oldest test-newest test-aarch64 bench gpu-check picture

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

test-versions: test-oldest test-newest

test-oldest test-newest: test-%: .venvs/%/ready
	.venvs/$*/bin/pytest -q $(PYTEST_ARGS)

test-aarch64: .venv/has-test $(ARM)/root/ready $(ARM)/packages/ready
	$(BIN)/python tests/aarch64/save_models.py $(ARM)/models
	PYTHONPATH=src:$(ARM)/packages SAVED_MODELS=$(ARM)/models \
		$(QEMU) -L $(ARM)/root $(ARM)/root/usr/bin/python3.11 -s -m pytest -q tests/aarch64 $(PYTEST_ARGS)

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

# The two ends of what the package allows. Each takes about 6 GB.
.venvs/oldest/ready: PYTHON = $(OLDEST_PYTHON)
.venvs/oldest/ready: ENDS = "torch==2.11.*" "numpy==2.0.*"
.venvs/newest/ready: PYTHON = $(NEWEST_PYTHON)
.venvs/newest/ready: ENDS = torch numpy
.venvs/oldest/ready .venvs/newest/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --upgrade $(ENDS) -e ".[test]"
	touch $@

# Debian's Python for arm64, only unpacked. Through a tar file, it belongs to the user who asked.
$(ARM)/root/ready:
	mkdir -p $(@D)
	mmdebstrap --variant=extract --arch=arm64 --include=python3,libgomp1,libstdc++6 bookworm $(@D).tar
	tar -xf $(@D).tar -C $(@D) --exclude=./dev
	rm $(@D).tar
	touch $@

$(ARM)/packages/ready: pyproject.toml
	rm -rf $(@D)
	python3 -m pip install --quiet --target $(@D) --python-version 3.11 --only-binary=:all: \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 . pytest
	touch $@
