# Every target does its own set-up. Needs the Python that .python-version names: LiteRT, ONNX Runtime and Ray have no
# build for a later one.
PYTHON ?= python$(shell cat .python-version)
# tflite-runtime 2.14 has wheels only for Linux, and for no Python after 3.11.
OLD_PYTHON ?= python3.11
VENV ?= .venv
# On Linux, PyPI's torch is a CUDA build of several GB, and mobilefit needs only the CPU one. To get that, pass
# PIP_OPTIONS="--extra-index-url URL" with the CPU index that PyTorch's install page names.
PIP_OPTIONS ?=

BIN := $(VENV)/bin
OLD := build/old-runtimes

.PHONY: install test lint demo test-old-runtimes

install: $(VENV)/installed

# The tests' networks are too small to gain from threads, so each core gets a process.
test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: install
	$(BIN)/python examples/digits.py out/digits
	$(BIN)/mobilefit fit mobilenet_v2 --resolution 96 --target host --target pixel1 --speedup 1.5 --fast --force \
		--data out/digits --out out/demo

test-old-runtimes: install $(OLD)/installed
	MOBILEFIT_OLD_PYTHON=$(abspath $(OLD))/bin/python $(BIN)/python -m pytest tests/old_runtimes

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install $(PIP_OPTIONS) -c constraints.txt -e '.[dev]'
	touch $@

$(OLD)/installed: benchmarks/requirements-old.txt
	test -x $(OLD)/bin/pip || $(OLD_PYTHON) -m venv $(OLD)
	$(OLD)/bin/python -m pip install $(PIP_OPTIONS) -r $<
	touch $@
