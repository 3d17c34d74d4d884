PYTHON ?= python3
NEWEST_PYTHON := 3.13
BIN := .venv/bin
INSTALLED := .venv/installed
PLAIN := .venv/plain
EXAMPLE_PACKAGES := .venv/example-packages
ENVIRONMENTS ?= .venv/environments
OLD_TENSORFLOWS := $(ENVIRONMENTS)/tensorflow-2.10/installed $(ENVIRONMENTS)/tensorflow-2.15/installed

.PHONY: parity test install-test environments environments-test lint bench mnist

parity: $(INSTALLED)
	@$(BIN)/parity check

# Many tests start a process, and the Keras worker writes no bytecode of its own.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q parity
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

install-test:
	.ci/install-test $(NEWEST_PYTHON)

environments: $(OLD_TENSORFLOWS)

environments-test: $(INSTALLED) environments
	PARITY_TEST_ENVIRONMENTS=$(abspath $(ENVIRONMENTS)) $(BIN)/pytest tests/environments

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# In a plain install with no pins, as users have it. The benchmarks themselves need psutil and pytest.
bench:
	$(PYTHON) -m venv $(PLAIN)
	$(PLAIN)/bin/pip install --quiet --upgrade --upgrade-strategy eager . psutil pytest
	$(PLAIN)/bin/python -m benchmarks $(BENCH)

# TensorFlow starts quietly only with both of these.
mnist: export TF_CPP_MIN_LOG_LEVEL = 3
mnist: export TF_ENABLE_ONEDNN_OPTS = 0
mnist: $(INSTALLED) $(EXAMPLE_PACKAGES)
	$(BIN)/python -m examples.copy_trained
	PYTHONPATH=$(EXAMPLE_PACKAGES) $(BIN)/python -m examples.train_side_by_side

# mlxtend is here for its MNIST file alone. It would bring SciPy, pandas and scikit-learn, all of which Keras
# imports when it finds them, at a cost to every start.
$(INSTALLED): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps mlxtend==0.25.0 --editable .
	touch $@

# Keras imports Matplotlib too, so it stays off the default path.
$(EXAMPLE_PACKAGES): examples/requirements.txt | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ --requirement $<
	touch $@

# The import compiles what TensorFlow uses, as a user's own runs would have. The worker writes no bytecode.
$(ENVIRONMENTS)/tensorflow-2.10/installed: OLD_PYTHON := 3.8
$(ENVIRONMENTS)/tensorflow-2.15/installed: OLD_PYTHON := 3.11
$(ENVIRONMENTS)/%/installed: tests/environments/%.txt
	PYENV_VERSION=$(OLD_PYTHON) python$(OLD_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $<
	TF_CPP_MIN_LOG_LEVEL=3 $(@D)/bin/python -c "import tensorflow, keras"
	touch $@
