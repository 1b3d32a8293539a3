PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# The tests of single parts. Those that play whole runs or start servers are left to `make test`.
QUICK := $(addprefix tests/,io schema data privacy training eval client_app tasks docs \
	strategies/test_lowrank.py strategies/test_private_mean.py split/test_guard.py) \
	--ignore tests/training/test_adapter.py --ignore tests/eval/test_report.py --ignore tests/tasks/test_runs.py
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-quick test-faults test-docs test-release lint docs

demo: $(INSTALLED)
	$(BIN)/silotune demo

test: $(INSTALLED)
	$(PYTEST)

test-quick: $(INSTALLED)
	$(PYTEST) $(QUICK)

test-faults: $(INSTALLED)
	@PATH="$$PATH:/usr/sbin"; command -v nginx >/dev/null || { echo "These tests start the real gateway. Install nginx." >&2; exit 1; }
	$(BIN)/pytest -m faults -rfEs

test-docs: $(INSTALLED)
	$(BIN)/pytest -m docs

test-release: $(INSTALLED)
	$(BIN)/pytest -m release

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/make_reference.py > docs/reference.md
	$(BIN)/python docker/write_examples.py

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
