# Every target but `wheels` and `offline` sets up its own virtual environment and builds the native code.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml $(wildcard csrc/*.* csrc/cpu/*.* csrc/cpu/*/*.*)

.PHONY: demo test test-quick test-lowest lint bench bench-quick docs wheels offline

demo: $(VENV)/.installed
	$(BIN)/ckpd sweep demo --vary adapt.method=contrast,freeze --overwrite

test: $(VENV)/.dev $(VENV)/references
	$(BIN)/pytest $(ARGS)

test-quick: $(VENV)/.dev $(VENV)/references
	OMP_NUM_THREADS=1 $(BIN)/pytest -n logical --dist loadfile -m "not (slow or weights or install)" $(ARGS)

test-lowest: .venv-lowest/pins.txt
	PIP_CONSTRAINT=$(abspath $<) $(MAKE) .venv-lowest/.dev .venv-lowest/references VENV=.venv-lowest
	$(MAKE) test VENV=.venv-lowest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.dev
	$(BIN)/pip install -e ".[bench]"
	$(BIN)/pytest bench --store bench/results $(ARGS)

bench-quick: $(VENV)/.dev
	$(BIN)/pytest bench --quick $(ARGS)

docs: $(VENV)/.dev
	$(BIN)/python -m bench.pages
	$(BIN)/mkdocs build

# For `offline` on a Linux machine with that Python. The second line needs torchvision and transformers there.
WHEELS_FOR ?= --python-version 3.12 --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64
DOWNLOAD = $(PYTHON) -m pip download --dest wheels --only-binary=:all: $(WHEELS_FOR)
wheels:
	$(DOWNLOAD) numpy pillow safetensors filelock pydantic typer rich pytest hypothesis
	$(DOWNLOAD) --no-deps timm peft

offline:
	$(PYTHON) -m bench.offline $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.dev: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install -e ".[dev]"
	touch $@ $(VENV)/.installed

# The reference functions of mamba-ssm and causal-conv1d, without their kernels. Their tests are skipped only where pip
# reaches no registry, which asking for pip's own versions shows.
$(VENV)/references: | $(VENV)/.dev
	MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE CAUSAL_CONV1D_FORCE_BUILD=TRUE CAUSAL_CONV1D_SKIP_CUDA_BUILD=TRUE \
	$(BIN)/pip install --no-cache-dir --no-deps --no-build-isolation --target $@ mamba-ssm causal-conv1d \
	|| { rm -rf $@; ! $(BIN)/pip index versions --retries 1 pip >/dev/null 2>&1 && echo "No registry: mamba-ssm's tests are skipped"; }

.venv-lowest/pins.txt: pyproject.toml
	mkdir -p $(@D)
	sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\(.*\)",.*/\1==\2/p' $< > $@
