# Every target but gpu-check sets up its own virtual environment. `make test VENV=path` uses another one.
PYTHON ?= python3
TORCH ?= 2.14.1
VENV ?= .venv
JOBS ?= 2
DEVICE ?= cuda
ARGS ?=
VERSIONS = 2.11.0 2.14.1 2.16.0

# pip would compile every module that it installs. Python keeps the bytecode of the few that are imported instead.
unexport PYTHONDONTWRITEBYTECODE

BIN = $(VENV)/bin
READY = $(VENV)/.lazybwd-ready
PYTEST = $(BIN)/python -m pytest

.PHONY: demo bench test test-slow test-gpu gpu-check test-ops fuzz test-versions lint

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile "torch==$(TORCH)" --editable ".[models,test,lint]"
	touch $@

demo: $(READY)
	$(BIN)/python -m models.demo $(ARGS)

bench: $(READY)
	$(BIN)/python -m models $(ARGS)

# The line tables of the C++ kernels take g++ a twentieth of its time, and no test reads them.
test: $(READY)
	AOT_INDUCTOR_ENABLE_LINE_TABLES=0 $(PYTEST) -n $(JOBS) --dist worksteal $(ARGS)

test-slow: $(READY)
	$(PYTEST) -n $(JOBS) -m slow $(ARGS)

test-gpu: $(READY)
	$(PYTEST) -m gpu $(ARGS)

gpu-check:
	$(PYTHON) -m models.gpu_check --device $(DEVICE) $(ARGS)

test-ops: $(READY)
	$(BIN)/python tests/end_to_end/op_sweep.py --jobs $(JOBS) $(ARGS)
	$(BIN)/python tests/end_to_end/op_sweep.py --jobs $(JOBS) --backend lazybwd --sample 20 --inputs 1 $(ARGS)

fuzz: $(READY)
	PYTHONPATH=tests $(BIN)/python tests/fuzz/fuzz_command.py --jobs $(JOBS) $(ARGS)

test-versions:
	for version in $(VERSIONS); do $(MAKE) test TORCH=$$version VENV=.venv-$$version || exit 1; done

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
