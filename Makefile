# Each target makes the virtual environment that it needs, from the versions in constraints.txt.
PYTHON ?= python3
R ?= R
LATEST_PYTHON ?= python3.13
EXTRAS := deseq,dev,distributed,rds,scanpy
VENV := .venv
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := $(VENV)/$(SCRIPTS)
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# Two workers with one thread each are faster than one worker with two.
SINGLE_THREADED := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
PYTEST := pytest --numprocesses 2 --dist loadgroup
# "off" builds the site without running the notebooks.
NOTEBOOKS ?= auto

.PHONY: demo test test-examples test-fast test-latest test-minimum test-r coverage lint docs benchmark benchmark-env

demo: $(VENV)/installed
	$(BIN)/skimpute demo

test: $(VENV)/installed-dev
	$(SINGLE_THREADED) $(BIN)/$(PYTEST) -m "not examples"

test-examples: $(VENV)/installed-dev
	$(SINGLE_THREADED) $(BIN)/$(PYTEST) -m examples

test-fast: $(VENV)/installed-dev
	$(SINGLE_THREADED) $(BIN)/$(PYTEST) -m "not slow and not examples"

# The newest releases of all libraries, in a new environment.
test-latest:
	$(LATEST_PYTHON) -m venv --clear .venv-latest
	.venv-latest/$(SCRIPTS)/pip install --quiet --editable ".[$(EXTRAS)]"
	$(SINGLE_THREADED) .venv-latest/$(SCRIPTS)/$(PYTEST) -m "not examples"

# Each lower bound of setup.cfg, at its last patch release unless the bound names one. uv resolves
# these constraints in seconds, where pip backtracks for many minutes.
test-minimum:
	$(PYTHON) -m venv --clear .venv-minimum
	sed -nE 's/^ +([a-z0-9-]+)(\[.*\])?>=([0-9.]+)$$/\1==\3.*/p' setup.cfg > .venv-minimum/constraints.txt
	.venv-minimum/$(SCRIPTS)/pip install --quiet uv
	.venv-minimum/$(SCRIPTS)/uv pip install --quiet --python .venv-minimum --constraint .venv-minimum/constraints.txt --editable ".[$(EXTRAS)]"
	$(SINGLE_THREADED) .venv-minimum/$(SCRIPTS)/$(PYTEST) -m "not examples"

# Needs SKIMPUTE_DATA, and R with Seurat, hdf5r and testthat; one test each needs harmony and
# SingleCellExperiment.
test-r: $(VENV)/installed-dev
	$(BIN)/python -m tests.write_r_data build/r/data
	mkdir -p build/r/library
	$(R) CMD INSTALL --library=build/r/library r
	R_LIBS=$(CURDIR)/build/r/library SKIMPUTE_R_DATA=$(CURDIR)/build/r/data SKIMPUTE_R_MANUAL=$(CURDIR)/docs/r.md \
		SKIMPUTE_COMMAND=$(CURDIR)/$(BIN)/skimpute \
		$(R) --no-echo -e 'testthat::test_dir("r/tests/testthat", package = "skimpute", load_package = "installed")'

coverage: $(VENV)/installed-dev
	$(SINGLE_THREADED) $(BIN)/$(PYTEST) --cov --cov-report term --cov-report html:build/coverage

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/installed-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs -D nb_execution_mode=$(NOTEBOOKS) . build/docs

benchmark: benchmark-env
	$(BIN)/python -m benchmarks $(PARTS)

# MAGIC's helper scprep asks for an old pandas, but runs with the pinned one.
benchmark-env: $(VENV)/installed-dev
	$(INSTALL) decorator Deprecated future
	$(INSTALL) --no-deps magic-impute==3.0.0 graphtools==2.1.0 scprep==1.2.3 tasklogger==1.2.0 PyGSP==0.6.1

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) --editable ".[$(EXTRAS)]"
	touch $@
