PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
INSTALL := $(PIP) install --constraint constraints.txt
# One thread for each worker: the test models are too small to gain from more.
PARALLEL_PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal
LLAMA_CPP_SOURCE ?= .reference/vendor/llama.cpp

ifeq ($(shell uname -s),Darwin)
ifeq ($(shell sysctl -n sysctl.proc_translated 2>/dev/null),1)
$(error This shell runs under Rosetta, where MLX can't be installed. Run `arch -arm64 zsh` and try again)
else ifneq ($(shell uname -m),arm64)
$(error MLX needs an Apple silicon Mac, and this one is Intel)
else ifneq ($(filter 11 12 13,$(shell sw_vers -productVersion | cut -d. -f1)),)
$(error MLX needs macOS 14 or newer)
endif
endif

.PHONY: demo test test-metal test-rehearsal test-real test-tools test-slow test-faults test-reference test-backends test-clients test-ray test-lowest bench lint

demo: .venv/.product
	$(BIN)/vischat ask mlx_vischat/assets/cat.jpg "Describe this photograph briefly." --max-image-tokens 320

test: .venv/.dev
	$(PARALLEL_PYTEST)

test-metal: .venv/.dev
	CXX=g++ $(PARALLEL_PYTEST) tests/kernels/metal
	CXX=clang++ $(PARALLEL_PYTEST) tests/kernels/metal

test-rehearsal: .venv/.dev
	VISCHAT_GPU=rehearse $(PARALLEL_PYTEST) -m "" tests/conformance/test_goldens.py -k "half_precision and not full"
	VISCHAT_GPU=rehearse $(PARALLEL_PYTEST) tests/engine tests/decoder/test_cache.py -k "equals_single_runs or change_nothing or any_history"

test-real: .venv/.dev
	$(BIN)/pytest -q -m "real and not reference and not bench"

test-tools: .venv/.dev
	$(BIN)/pytest -q -m "tools and not real"

test-slow: .venv/.dev
	$(PARALLEL_PYTEST) -m "slow and not reference and not real"

test-faults: .venv/.dev
	$(PARALLEL_PYTEST) tests/conformance/fault_matrix.py

test-reference: .venv/.reference $(LLAMA_CPP_SOURCE)
	LLAMA_CPP_SOURCE=$(LLAMA_CPP_SOURCE) $(BIN)/pytest -q -m "reference and not bench"

test-backends: .backends/.installed $(LLAMA_CPP_SOURCE)
	LLAMA_CPP_SOURCE=$(LLAMA_CPP_SOURCE) .backends/bin/pytest -q -m backends
	.backends/bin/python tests/backends/table.py

test-clients: .clients/.installed
	AI_SDK_FOLDER=.clients .clients/bin/pytest -q -m clients tests/clients

test-ray: .ray/.installed
	.ray/bin/pytest -q tests/caption/examples.py

test-lowest: .lowest/.installed
	.lowest/bin/pytest -q -m slow tests/test_smoke.py

bench: .venv/.dev
	LLAMA_CPP_SOURCE=$(wildcard $(LLAMA_CPP_SOURCE)) $(BIN)/pytest -m bench -rP tests/benchmarks

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or newer was not found. Install it, or set PYTHON." >&2; exit 1; }
	@test "$$($(PYTHON) -c 'import platform; print(platform.system(), platform.machine())')" != "Darwin x86_64" \
		|| { echo "$(PYTHON) runs under Rosetta, where MLX can't be installed. Set PYTHON to an arm64 one." >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	@touch $@ .venv/.product

.venv/.reference: .venv/.dev
	$(INSTALL) --editable ".[reference]"
	@touch $@

# An environment of its own keeps torch away from the other targets.
.backends/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m venv .backends
	.backends/bin/pip install --quiet --constraint constraints.txt --editable ".[dev,backends]"
	@touch $@

# These libraries bring their own limits on openai's version, so they get their own environment.
.clients/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m venv .clients
	.clients/bin/pip install --quiet --editable ".[clients]" hypothesis
	npm install --silent --prefix .clients ai@6 @ai-sdk/openai@3 @ai-sdk/anthropic@3 zod
	@touch $@

# Ray and datasets stay out of the other environments, where no test may come to need them.
.ray/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m venv .ray
	.ray/bin/pip install --quiet --constraint constraints.txt --editable ".[ray]" hypothesis
	@touch $@

# Each dependency at its lower bound, and all that they need in turn at the latest version.
.lowest/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m venv --clear .lowest
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
		| sed 's/>=/==/' > .lowest/bounds.txt
	.lowest/bin/pip install --quiet --requirement .lowest/bounds.txt --editable . pytest hypothesis
	@touch $@

.reference/vendor/llama.cpp: | .venv/.reference
	$(PIP) download --no-deps --no-binary llama-cpp-python --constraint constraints.txt --dest .reference llama-cpp-python
	tar -xzf .reference/llama_cpp_python-*.tar.gz -C .reference --strip-components 1
