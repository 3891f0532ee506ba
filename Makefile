# Every target installs what it needs first. CONTRIBUTING.md describes them.

MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= Explain in three sentences why the sky is blue.
JOBS ?= $(shell scripts/count-jobs)

# For `make package`. Hopper's PTX, unlike a later one, serves every card that has no code here.
# It would cost an RTX 50 gigabytes, so 120-real must stay beside it.
CUDA := AUTO
CUDA_ARCHITECTURES := 80-real;86-real;89-real;90a-real;120-real;90-virtual

# These two reach the shell as variables, unexpanded, so that quotes and $ in them stay text.
override MODEL := $(value MODEL)
override PROMPT := $(value PROMPT)
export MODEL PROMPT

PYTHON := .venv/bin/python
CONFIGURE := CMAKE_GENERATOR=Ninja cmake -S . >/dev/null
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1
CXX_FILES = $(shell find src python examples tests benchmarks \
  -name '*.h' -o -name '*.c' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# The emulator has its own headers in place of CUDA's, which only its own build finds.
TIDY_FILES = $(filter-out tests/emulator/%,$(filter %.cpp %.cu,$(CXX_FILES)))
SHELL_FILES = .ci/run $(filter-out %.py %/__pycache__,$(wildcard scripts/*))

.PHONY: run build package test test-real test-package sanitize lint format clean configure-tests
.PHONY: cluster test-clients test-deploy soak sanitize-threads
.PHONY: packages-build packages-test packages-lint packages-wheel
.NOTPARALLEL:

run: build
	@printf '\n> %s\n\n' "$$PROMPT" >&2
	@build/moerun generate "$$MODEL" --quantize q4m -p "$$PROMPT"

# With the defaults, the first replica's cache would fill a card that the two share.
cluster: build .venv/deploy.installed
	@$(PYTHON) deploy/cluster.py --moerun build/moerun --smg .venv/bin/smg "$$MODEL" -- \
	  --quantize q4m --context 8k --parallel 4

build: packages-build
	@$(CONFIGURE) -B build -DMOERUN_TESTS=OFF -DMOERUN_PYTHON=OFF
	@cmake --build build --parallel $(JOBS) --target moerun >&2

# The wheel's build leaves in build-package all that the other two packages need but the C library.
package: .venv/package.installed
	@scripts/install-packages deb
	@rm -rf dist
	@CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PYTHON) -m pip wheel . --verbose --wheel-dir dist \
	  --no-deps --no-cache-dir --no-build-isolation --config-settings build-dir=build-package \
	  --config-settings cmake.define.MOERUN_CUDA=$(CUDA) \
	  --config-settings 'cmake.define.CMAKE_CUDA_ARCHITECTURES=$(CUDA_ARCHITECTURES)'
	@cmake --build build-package --parallel $(JOBS) --target moerun_shared
	@cpack --config build-package/CPackConfig.cmake -B dist
	@rm -r dist/_CPack_Packages
	@ls dist/*

test: configure-tests
	@cmake --build build --parallel $(JOBS)
	@$(PYTHON) scripts/run_tests.py build

test-real: build .venv/real.installed
	@$(PYTHON) -m pytest tests/real

test-package: package packages-test .venv/test.installed
	@$(PYTHON) -m pytest tests/package

test-clients: build .venv/clients.installed
	@scripts/install-packages page
	@$(PYTHON) -m pytest tests/server/clients

test-deploy: build .venv/deploy.installed .venv/bin/promtool
	@scripts/install-packages deploy
	@PATH="$(CURDIR)/.venv/bin:$$PATH" $(PYTHON) -m pytest -s tests/deploy tests/server/test_operating.py

# Installed, Debian's package would start a server on every interface.
.venv/bin/promtool: | .venv/deploy.installed
	cd .venv && apt-get download prometheus && dpkg-deb --extract prometheus_*.deb prometheus
	mv .venv/prometheus/usr/bin/promtool $@
	rm -r .venv/prometheus*

soak: build .venv/test.installed
	@$(PYTHON) -m pytest -s tests/server/soak

# The SLOW tests would take an emulator too long.
.PHONY: test-neon
test-neon: SLOW := *RealModels*:*Thousand*:*Sampling*:*Qwen3*:*GptOss*:*Granite*:*Mixtral*
test-neon: packages-test .venv/test.installed
	@scripts/install-packages neon
	@CMAKE_GENERATOR=Ninja cmake -S tests/neon -B build-neon >/dev/null
	@cmake --build build-neon --parallel $(JOBS)
	@build-neon/emulate build-neon/conformance_test --gtest_brief=1 \
	  --gtest_filter='*/cpu_neon:-$(SLOW)'
	@$(PYTHON) tests/oracle/check.py build-neon/moerun --cases tests/oracle --jobs $(JOBS)

# The GPU's kernels on the host. Here too, the SLOW tests would take too long.
.PHONY: test-emulated
EMULATED_TESTS ?= */cuda_*
test-emulated: SLOW := *RealModels*:*Thousand*:*Gibibytes*:*Qwen3*:*GptOss*:*Granite*:*Mixtral*
test-emulated:
	@scripts/install-packages build test emulator
	@$(CONFIGURE) -B build-emulated -DMOERUN_EMULATED_GPU=ON
	@cmake --build build-emulated --parallel $(JOBS) --target conformance_test
	@build-emulated/conformance_test --gtest_brief=1 --gtest_filter='$(EMULATED_TESTS):-$(SLOW)'

# A finding aborts, since the usual exit status of 1 would pass for a report of bad input.
# The shared libstdc++ goes first, since ASan misses throws inside the static one and misreports.
sanitize: packages-test .venv/test.installed
	@$(CONFIGURE) -B build-sanitize -DMOERUN_CUDA=OFF -DCMAKE_CXX_FLAGS='$(SANITIZERS)' \
	  -DCMAKE_CXX_STANDARD_LIBRARIES=-l:libstdc++.so.6
	@cmake --build build-sanitize --parallel $(JOBS)
	@ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1:print_stacktrace=1 \
	  CFLAGS='$(SANITIZERS)' $(PYTHON) scripts/run_tests.py build-sanitize

sanitize-threads: export TSAN_OPTIONS := halt_on_error=1:abort_on_error=1
sanitize-threads: packages-test .venv/test.installed
	@$(CONFIGURE) -B build-threads -DMOERUN_CUDA=OFF \
	  -DCMAKE_CXX_FLAGS='-fsanitize=thread -g1 -Wno-tsan' \
	  -DCMAKE_CXX_STANDARD_LIBRARIES=-l:libstdc++.so.6
	@cmake --build build-threads --parallel $(JOBS) --target moerun http_test
	@build-threads/http_test --gtest_brief=1
	@MOERUN_BINARY=build-threads/moerun $(PYTHON) -m pytest tests/server

# A finding fails it, and leaves its input in build-fuzz.
.PHONY: fuzz
FUZZ_SECONDS ?= 600
# clang would warn of libstdc++'s own use of what it has deprecated.
FUZZ_FLAGS := -fsanitize=fuzzer-no-link -D_GLIBCXX_ASSERTIONS -Wno-deprecated-declarations
fuzz:
	@scripts/install-packages build fuzz
	@$(CONFIGURE) -B build-fuzz -DMOERUN_CUDA=OFF -DMOERUN_TESTS=OFF -DMOERUN_FUZZ=ON \
	  -DMOERUN_FUZZ_SECONDS=$(FUZZ_SECONDS) -DCMAKE_CXX_COMPILER=clang++-22 \
	  -DCMAKE_CXX_FLAGS='$(SANITIZERS) $(FUZZ_FLAGS)'
	@cmake --build build-fuzz --parallel $(JOBS) --target fuzzers
	@ASAN_SYMBOLIZER_PATH=$$(command -v addr2line) UBSAN_OPTIONS=print_stacktrace=1 \
	  ctest --test-dir build-fuzz --parallel $(JOBS) --verbose

.PHONY: hip hip-check
HIP_ARCHITECTURES ?= gfx1151
CONFIGURE_HIP = $(CONFIGURE) -B build-hip -DMOERUN_HIP=ON \
  '-DMOERUN_HIP_ARCHITECTURES=$(HIP_ARCHITECTURES)'

hip: packages-build
	@$(CONFIGURE_HIP) -DMOERUN_TESTS=OFF
	@cmake --build build-hip --parallel $(JOBS) --target moerun

hip-check: packages-test .venv/test.installed
	@$(CONFIGURE_HIP) -DMOERUN_TESTS=ON
	@cmake --build build-hip --parallel $(JOBS) --target moerun conformance_test
	$(PYTHON) tests/oracle/check.py build-hip/moerun --device hip --cases tests/oracle
	build-hip/conformance_test --gtest_brief=1 '--gtest_filter=*hip*'
	build-hip/moerun tune --device hip
	build-hip/moerun bench --synthetic configs/gpt-oss-20b.json --device hip

# The tensor cores' products are all in headers, which each decoder's generated file includes.
lint: packages-lint configure-tests .venv/lint.installed
	@clang-format-22 --dry-run --Werror $(CXX_FILES)
	@shellcheck $(SHELL_FILES)
	@$(PYTHON) -m ruff format --check
	@$(PYTHON) -m ruff check
	@$(PYTHON) -m mypy
	@$(PYTHON) scripts/tidy.py build $(JOBS) $(TIDY_FILES) \
	  $$(find build/src -name products_q4_k.cu)

format: packages-lint .venv/lint.installed
	@clang-format-22 -i $(CXX_FILES)
	@$(PYTHON) -m ruff check --select I --fix
	@$(PYTHON) -m ruff format

clean:
	rm -rf build build-* dist .venv .mypy_cache .pytest_cache .ruff_cache

configure-tests: packages-test .venv/test.installed
	@$(CONFIGURE) -B build -DMOERUN_TESTS=ON -DMOERUN_PYTHON=ON \
	  -DPython_EXECUTABLE='$(CURDIR)/$(PYTHON)'

packages-build:
	@scripts/install-packages build

packages-test:
	@scripts/install-packages build wheel test

packages-lint:
	@scripts/install-packages build wheel test lint

packages-wheel:
	@scripts/install-packages build wheel

.venv/%.installed: $(wildcard requirements/*.txt) | packages-wheel
	python3 -m venv .venv
	$(PYTHON) -m pip install --quiet -r requirements/$*.txt
	@touch $@
