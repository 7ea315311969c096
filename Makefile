PYTHON ?= python3
BIN := .venv/bin
COLAB := .venv-colab/bin
NBVAL := --nbval-lax --nbval-current-env
SITE_PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
SOURCES := _config.yml _toc.yml $(shell find book notebooks tq -name __pycache__ -prune -o -type f -print 2>/dev/null)

# Jupyter Book starts its kernels with the first `python` on the path.
export PATH := $(CURDIR)/$(BIN):$(PATH)
# On a machine with a GPU, "Reproduce it yourself" would otherwise begin a long run and fetch its data.
export TQ_AUTO_SCALE := smoke

.PHONY: book pdf labs scoreboard test test-all test-quick test-site lint test-colab gpu gpu-tests gpu-speed setup repository clean
# The targets share two cores, and chapter 7 takes timings.
.NOTPARALLEL:

# Without -W a failing cell exits 0, and without --all a change to tq executes nothing.
book: .venv/model.stamp
	$(BIN)/jupyter-book build . -W -n --keep-going --all
	@touch _build/book.stamp
	@echo "The book is built. Open $(CURDIR)/_build/html/index.html in a browser."

pdf: .venv/tools.stamp _build/book.stamp
	$(BIN)/python -m book.print_book _build/html _build/turboquant.pdf
	@echo "The book is printed: $(CURDIR)/_build/turboquant.pdf"

test-site: .venv/tools.stamp _build/book.stamp
	TQ_SITE=_build/html $(BIN)/pytest tests/site

# These two targets execute the chapters again only if something has changed since the last build.
_build/book.stamp: $(SOURCES) .venv/model.stamp
	$(MAKE) book

labs: .venv/tools.stamp
	$(BIN)/python book/labs/build.py

scoreboard: .venv/installed.stamp
	$(BIN)/python -m book.verdicts

test: lint setup
	$(BIN)/pytest --durations=25 --ignore tests/site
	$(BIN)/pytest $(NBVAL) notebooks

test-all: test
	$(BIN)/pytest --durations=25 --ignore tests/site -m sweep

# For use while editing: the quantizers, the cache, the baselines and the CPU kernels, on tiny models.
QUICK := $(patsubst %,tests/test_%.py,codebook packing rotation quantizer qjl outliers) \
	tests/kv tests/baselines/test_arithmetic.py tests/kernels/test_cpu.py
test-quick: .venv/tools.stamp
	$(BIN)/pytest -q -m "not slow and not cuda and not sweep" $(QUICK)

lint: .venv/tools.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# pytest would load the plug-ins of .venv's packages, even where an older version hides them.
test-colab: export PYTEST_DISABLE_PLUGIN_AUTOLOAD := 1
test-colab: setup .venv-colab/installed.stamp
	$(COLAB)/python -m pip list --local
	$(COLAB)/python -m pytest tests/kv tests/course tests/experiments/test_planner.py tests/kernels/test_compiles_for_colab.py
	$(COLAB)/python -m pytest -p nbval.plugin $(NBVAL) notebooks/06_real_model.ipynb

# These install nothing and need no network. The PATH above makes `python3` that of .venv, if there is one.
OUT ?= runs/gpu
gpu:
	@$(MAKE) --keep-going gpu-tests gpu-speed

gpu-tests:
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -m cuda -n auto --maxschedchunk=1 --tb=short --record="$(OUT)/gpu-tests.jsonl"

gpu-speed:
	$(PYTHON) -m tq.experiments speed --scale gpu --device cuda --out "$(OUT)"

setup: .venv/tools.stamp .venv/model.stamp

# The address reaches the script through the environment, so neither make nor the shell reads it as code.
override export URL := $(value URL)
repository:
	@$(PYTHON) book/set_repository.py "$$URL"

clean:
	rm -rf _build

$(BIN)/pip:
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('The book needs Python 3.11 or newer: try make PYTHON=python3.11')"
	$(PYTHON) -m venv .venv

.venv/installed.stamp: requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -r requirements.txt -e .
	touch $@

# The book builds without these, some of which have no wheels for every platform.
.venv/tools.stamp: requirements-test.txt .venv/installed.stamp
	$(BIN)/pip install -r requirements-test.txt
	touch $@

# Downloading first keeps progress bars out of the chapters.
.venv/model.stamp: .venv/installed.stamp
	$(BIN)/python -c "from tq.course import DEFAULT_MODEL, load_model; load_model(DEFAULT_MODEL, 'cpu', 'auto')"
	touch $@

# Colab's versions lie in front of .venv, which supplies the rest, so there is no second torch.
.venv-colab/installed.stamp: requirements-colab.txt .venv/tools.stamp
	$(BIN)/python -m venv --clear --without-pip .venv-colab
	$(BIN)/python $(SITE_PACKAGES) > "$$($(COLAB)/python $(SITE_PACKAGES))/behind.pth"
	$(COLAB)/python -m pip install -r requirements-colab.txt -e .
	touch $@
