# Every target sets up what it needs, in a local virtual environment.

SHELL := bash -o pipefail
PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

# OpenMP's idle threads would spin, which takes more of the processor than the tests do.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp')
SOURCES := $(shell find csrc -type f) flash_ext/_problem.py \
  $(addprefix tools/,argument_header.py native_build.py spirv.py toolchains.py vulkan_build.py)

.PHONY: demo test test-long test-download test-native test-install test-windows test-cross
.PHONY: gpu-compile gpu-report bench lint format build wheels clean

demo: build ## TEXT=file trains on your own text
	$(BIN)/python examples/train_characters.py --device $(DEVICE) $(if $(TEXT),"$(TEXT)")

test: build $(VENV)/requirements-dev.done
	$(PYTEST) --part quick $(ARGS)

test-long: build $(VENV)/requirements-dev.done ## all that `make test` leaves out
	@# A software driver keeps gigabytes for its shaders until the process ends. 5 means no tests.
	for round in '0 --dist loadfile' '1 --dist loadfile' '2 --dist loadfile' '3 --dist load'; do \
	  $(PYTEST) --part long -n 2 --round $$round $(ARGS) || [ $$? = 5 ] || exit 1; \
	done

test-download: build $(VENV)/requirements-dev.done
	$(PYTEST) -m download

# Sanitizers, and on x86-64 emulated processors, which need qemu-user and g++-aarch64-linux-gnu.
test-native:
	$(MAKE) --no-print-directory -j$(shell nproc) -f tests/native/Makefile

test-install: build $(VENV)/requirements-dev.done
	$(BIN)/python tools/check_install.py $(ARGS)

test-windows: build $(VENV)/requirements-dev.done ## under Wine; needs micromamba
	$(BIN)/python -m tools.windows test $(ARGS)

test-cross: $(VENV)/requirements.done $(VENV)/requirements-dev.done ## needs micromamba
	$(BIN)/python -m tools.cross_check

gpu-compile: build ## ARGS names chips, --quick, or --only PATTERN
	$(BIN)/python -m tools.gpu_compile $(ARGS)

gpu-report:
	tools/gpu_report.sh $(PYTHON)

bench: build
	$(BIN)/python -m bench $(or $(ARGS),attention)

lint: $(VENV)/requirements.done $(VENV)/requirements-dev.done
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/requirements-dev.done
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

build: $(VENV)/build.done

wheels: $(VENV)/requirements.done $(VENV)/requirements-dev.done ## for Linux and Windows, into dist
	$(BIN)/python -m build --no-isolation --wheel
	$(BIN)/python -m tools.windows wheel

clean:
	rm -rf build flash_ext/*.so flash_ext/vulkan/*.so flash_ext/vulkan/generated $(VENV)/build.done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.done: %.txt | $(BIN)/python
	@echo "Installing the packages of $< into $(VENV)"
	@$(BIN)/python -m pip install --quiet -r requirements.txt -r $<
	@touch $@

# In place, so that ninja recompiles only what changed. A .pth file makes the checkout importable.
$(VENV)/build.done: $(SOURCES) setup.py $(VENV)/requirements.done
	@echo "Compiling the shaders and the extensions. The first build takes a few minutes."
	@$(BIN)/python setup.py --quiet build_ext --inplace
	@$(BIN)/python -c "import os, site; print(os.getcwd(), file=open(site.getsitepackages()[0] + '/flash_ext.pth', 'w'))"
	@touch $@

.SECONDARY:
