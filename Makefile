PYTHON ?= python3
VENV ?= .venv
# On Linux, PyPI has only torch's CUDA build. If this is empty, the index is never contacted.
CPU_INDEX ?= https://download.pytorch.org/whl/cpu

BIN := $(VENV)/bin
TORCH_VERSION := $(shell sed -n 's/^torch==//p' constraints.txt)
HAS_TORCH := $(VENV)/.torch-$(TORCH_VERSION)
HAS_PACKAGE := $(VENV)/.package
HAS_TOOLS := $(VENV)/.tools
PIP_INSTALL := $(BIN)/pip install --no-compile --disable-pip-version-check
FIND_CPU_TORCH := $(PIP_INSTALL) --no-deps --retries 0 --timeout 10 torch==$(TORCH_VERSION)+cpu

# Nothing is compiled as it is installed, so each module must keep its bytecode from its first import.
unexport PYTHONDONTWRITEBYTECODE

# uv is several times as fast as pip, but does not read pip's settings, so pip takes over if it fails.
define install
$(PIP_INSTALL) --quiet -c constraints.txt uv && $(BIN)/uv pip install --python $(BIN)/python -c constraints.txt $(1) \
	|| $(PIP_INSTALL) -c constraints.txt $(1)
endef

.PHONY: demo test test-latest lint style types pytest fixtures torch cuda

demo: $(HAS_PACKAGE)
	@echo "==> Running the demo. The first import of torch takes some seconds."
	@$(BIN)/replay demo

test: style
	@$(MAKE) --no-print-directory -j 2 types pytest

test-latest: $(HAS_TOOLS)
	$(BIN)/pytest -m latest_torch

lint: style types

style: $(HAS_TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

types: $(HAS_TOOLS)
	$(BIN)/mypy

pytest: $(HAS_TOOLS)
	$(BIN)/pytest -n 2 --dist worksteal

fixtures: $(HAS_TOOLS)
	$(BIN)/python -m simulator.fixtures

torch: $(HAS_TORCH)

# Three equals signs, since two would accept the CPU build.
cuda: | $(BIN)/pip
	@echo "==> Installing torch $(TORCH_VERSION) with CUDA, which is several GB"
	@$(PIP_INSTALL) torch===$(TORCH_VERSION)
	@touch $(HAS_TORCH)

$(BIN)/pip:
	@echo "==> Making $(VENV)"
	@$(PYTHON) -m venv $(VENV)

# pip's own indexes are asked first, since a mirror or a folder of wheels may hold the CPU build.
$(HAS_TORCH): | $(BIN)/pip
	@echo "==> Installing torch $(TORCH_VERSION) for the CPU, about 200 MB. For a GPU, run: make cuda"
	@if [ "$$(uname -s)" != Linux ]; then \
		$(PIP_INSTALL) torch==$(TORCH_VERSION); \
	elif $(FIND_CPU_TORCH) 2>/dev/null; then \
		true; \
	elif [ -n "$(CPU_INDEX)" ] && $(FIND_CPU_TORCH) --index-url "$(CPU_INDEX)"; then \
		true; \
	else \
		echo "==> Found no CPU build. Installing the ordinary one, which with its CUDA libraries is several GB"; \
		$(PIP_INSTALL) torch==$(TORCH_VERSION); \
	fi
	@touch $@

$(HAS_PACKAGE): pyproject.toml constraints.txt | $(HAS_TORCH)
	@echo "==> Installing grpo-replay and what it needs"
	@$(call install,-e .)
	@touch $@

$(HAS_TOOLS): pyproject.toml constraints.txt | $(HAS_TORCH)
	@echo "==> Installing grpo-replay, its extras and the development tools"
	@$(call install,-e ".[dev]")
	@touch $(HAS_PACKAGE) $@
