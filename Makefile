# Every target installs what it needs first. CONTRIBUTING.md describes them.

MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= Explain in three sentences why the sky is blue.
JOBS ?= $(shell scripts/count-jobs)

# These two reach the shell as variables, unexpanded, so that quotes and $ in them stay text.
override MODEL := $(value MODEL)
override PROMPT := $(value PROMPT)
export MODEL PROMPT

PYTHON := .venv/bin/python
CONFIGURE := CMAKE_GENERATOR=Ninja cmake -S . >/dev/null
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1
CXX_FILES = $(shell find src tests benchmarks \
  -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
SHELL_FILES = .ci/run $(filter-out %.py %/__pycache__,$(wildcard scripts/*))

.PHONY: run build test test-real sanitize lint format clean configure-tests
.PHONY: packages-build packages-test packages-lint
.NOTPARALLEL:

run: build
	@printf '\n> %s\n\n' "$$PROMPT" >&2
	@build/moerun generate "$$MODEL" --quantize q4 -p "$$PROMPT"

build: packages-build
	@$(CONFIGURE) -B build -DMOERUN_TESTS=OFF
	@cmake --build build --parallel $(JOBS) --target moerun >&2

test: configure-tests .venv/test.installed
	@cmake --build build --parallel $(JOBS)
	@$(PYTHON) scripts/run_tests.py build

test-real: build .venv/real.installed
	@$(PYTHON) -m pytest tests/real

# A finding aborts, since the usual exit status of 1 would pass for a report of bad input.
# The shared libstdc++ goes first, since ASan misses throws inside the static one and misreports.
sanitize: .venv/test.installed
	@$(CONFIGURE) -B build-sanitize -DMOERUN_CUDA=OFF -DCMAKE_CXX_FLAGS='$(SANITIZERS)' \
	  -DCMAKE_CXX_STANDARD_LIBRARIES=-l:libstdc++.so.6
	@cmake --build build-sanitize --parallel $(JOBS)
	@ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1:print_stacktrace=1 \
	  $(PYTHON) scripts/run_tests.py build-sanitize

.PHONY: hip hip-check
HIP_ARCHITECTURES ?= gfx1151
CONFIGURE_HIP = $(CONFIGURE) -B build-hip -DMOERUN_HIP=ON \
  '-DMOERUN_HIP_ARCHITECTURES=$(HIP_ARCHITECTURES)'

hip: packages-build
	@$(CONFIGURE_HIP) -DMOERUN_TESTS=OFF
	@cmake --build build-hip --parallel $(JOBS) --target moerun

hip-check: .venv/test.installed
	@$(CONFIGURE_HIP) -DMOERUN_TESTS=ON
	@cmake --build build-hip --parallel $(JOBS) --target moerun conformance_test
	$(PYTHON) tests/oracle/check.py build-hip/moerun --device hip --cases tests/oracle
	build-hip/conformance_test --gtest_brief=1 '--gtest_filter=*hip*'
	build-hip/moerun tune --device hip
	build-hip/moerun bench --synthetic configs/gpt-oss-20b.json --device hip

lint: packages-lint configure-tests .venv/lint.installed
	@clang-format-22 --dry-run --Werror $(CXX_FILES)
	@shellcheck $(SHELL_FILES)
	@$(PYTHON) -m ruff format --check
	@$(PYTHON) -m ruff check
	@$(PYTHON) -m mypy
	@$(PYTHON) scripts/tidy.py build $(JOBS) $(filter %.cpp %.cu,$(CXX_FILES))

format: packages-lint .venv/lint.installed
	@clang-format-22 -i $(CXX_FILES)
	@$(PYTHON) -m ruff check --select I --fix
	@$(PYTHON) -m ruff format

clean:
	rm -rf build build-* .venv .mypy_cache .pytest_cache .ruff_cache

configure-tests: packages-test
	@$(CONFIGURE) -B build -DMOERUN_TESTS=ON

packages-build:
	@scripts/install-packages build

packages-test:
	@scripts/install-packages build test

packages-lint:
	@scripts/install-packages build test lint

.venv/%.installed: $(wildcard requirements/*.txt) | packages-test
	python3 -m venv .venv
	$(PYTHON) -m pip install --quiet -r requirements/$*.txt
	@touch $@
