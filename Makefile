# Each target installs what it needs in .venv. test-arm and test-clang also need the system packages in .ci/run.
PYTHON_VERSION := $(file < .python-version)
PYTHON := $(or $(PYTHON),$(shell command -v python$(PYTHON_VERSION) || command -v python3))
CLANG ?= $(shell command -v clang++-19 || echo clang++)
PEER_PYTHON_VERSION := 3.14
VENV := $(CURDIR)/.venv
PEER_VENV := $(CURDIR)/build/peers
export PATH := $(VENV)/bin:$(PATH)
PY := $(VENV)/bin/python
PIP := $(VENV)/bin/uv pip install --quiet --python $(PY)
# Worker processes share cores, so their idle OpenMP threads must not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(PY) -P -m pytest -q
IN_PARALLEL := --numprocesses=logical --maxprocesses=4 --dist=worksteal
CHECK_VERSION := -c "import sys; sys.exit(sys.version_info < tuple(map(int, '$(PYTHON_VERSION)'.split('.'))))"
get_package_directory = $$($(PY) -c "import importlib.util as u; print(u.find_spec('$(1)').submodule_search_locations[0])")
NATIVE = -DQLX_TESTS=ON -DQLX_SIMDE_DIR=$(call get_package_directory,simde_py)/simde
WITH_TORCH = -DQLX_TORCH_DIR=$(call get_package_directory,torch)
# Ninja cannot join the jobserver of make 4.3.
cmake_build = cmake -GNinja --log-level=WARNING -S . -B build/$(1) $(2) && MAKEFLAGS= cmake --build build/$(1) $(3)
# A copy of the package that holds the library of another build.
copy_package = rm -rf build/$(1)/package && mkdir build/$(1)/package && \
  tar -c --exclude='*.so' --exclude=__pycache__ torch_qlinear_xpu | tar -x -C build/$(1)/package && \
  cp build/$(1)/libqlinear_cpu.so build/$(1)/package/torch_qlinear_xpu
WITH_SANITIZERS = -DCMAKE_CXX_FLAGS="-g1 -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all"
FUZZ_TESTS = tests/robustness/test_fuzz.py tests/robustness/test_file_fuzz.py
CXX_SOURCES = $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h')

# uv installs no bytecode, and without a cache every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
# Hub downloads raise OverflowError if this timeout exceeds 24 days, as it does where it is set to mean "none".
export HF_HUB_ETAG_TIMEOUT := $(shell t=$${HF_HUB_ETAG_TIMEOUT:-10}; echo $$((t < 600 ? t : 600)))

.PHONY: build build-clang demo test test-clang test-arm test-sanitizers test-architectures test-install fuzz fuzz-sanitizers lint format benchmark FORCE

build: $(VENV)/.dev
	$(call cmake_build,host,$(WITH_TORCH) -DQLX_OUTPUT_DIR=$(CURDIR)/torch_qlinear_xpu $(NATIVE),--target qlinear_cpu)

build-clang: $(VENV)/.dev
	$(call cmake_build,clang,-DCMAKE_CXX_COMPILER=$(CLANG) $(WITH_TORCH) $(NATIVE),--target qlinear_cpu)

# Recreated if its interpreter is missing or too old.
$(VENV)/pyvenv.cfg: $(shell $(PY) $(CHECK_VERSION) 2> /dev/null || echo FORCE)
	@$(PYTHON) $(CHECK_VERSION) || { echo "$(PYTHON) is older than Python $(PYTHON_VERSION): set PYTHON to a newer one"; exit 1; }
	$(PYTHON) -m venv --clear $(VENV)

$(VENV)/.dev: $(VENV)/pyvenv.cfg requirements-dev.txt pyproject.toml
	test -x $(VENV)/bin/uv || $(PY) -m pip install --quiet uv
	$(PIP) -r requirements-dev.txt
	QLINEAR_XPU_SKIP_BUILD=1 $(PIP) --no-build-isolation --no-deps --editable .
	touch $@

$(VENV)/.benchmark: $(VENV)/.dev requirements-benchmark.txt
	$(PIP) -r requirements-benchmark.txt
	touch $@

$(PEER_VENV)/.installed: requirements-benchmark-peers.txt | $(VENV)/.dev
	$(VENV)/bin/uv venv --quiet --clear --no-project --python $(PEER_PYTHON_VERSION) $(PEER_VENV)
	$(VENV)/bin/uv pip install --quiet --python $(PEER_VENV) -r $<
	touch $@

demo: build
	$(PY) -m torch_qlinear_xpu demo

test: build
	cmake --build build/host --target native_tests && build/host/tests/native/native_tests --emulate
	$(PYTEST) $(IN_PARALLEL)

test-clang: build-clang
	cmake --build build/clang --target native_tests && build/clang/tests/native/native_tests
	$(call copy_package,clang)
	PYTHONPATH=$(CURDIR)/build/clang/package $(PYTEST) tests/operators -k "not reference and not registration"

test-arm: $(VENV)/.dev
	$(call cmake_build,arm,-DQLX_TESTS=ON -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static)
	qemu-aarch64 -cpu cortex-a76 build/arm/tests/native/native_tests portable neon
	for bits in 128 256 512; do echo "SVE at $$bits bits"; \
	  qemu-aarch64 -cpu max,sve-default-vector-length=$$((bits / 8)) build/arm/tests/native/native_tests sve || exit; done

test-sanitizers: $(VENV)/.dev
	$(call cmake_build,sanitizers,$(NATIVE) $(WITH_SANITIZERS),--target native_tests)
	build/sanitizers/tests/native/native_tests

test-architectures: build
	ALL_ARCHITECTURES=1 $(PYTEST) $(IN_PARALLEL) tests/integrations/test_architectures.py

test-install: build
	$(PYTEST) tests/install

fuzz: build
	FUZZ_CALLS=100000 $(PYTEST) $(IN_PARALLEL) $(FUZZ_TESTS)

# The same fuzzers, on a library with AddressSanitizer and UndefinedBehaviorSanitizer. Python itself is not instrumented.
fuzz-sanitizers: $(VENV)/.dev
	$(call cmake_build,sanitizers,$(WITH_TORCH) $(NATIVE) $(WITH_SANITIZERS),--target qlinear_cpu)
	$(call copy_package,sanitizers)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
	  PYTHONPATH=$(CURDIR)/build/sanitizers/package FUZZ_CALLS=$${FUZZ_CALLS:-4000} $(PYTEST) $(IN_PARALLEL) $(FUZZ_TESTS)

lint: $(VENV)/.dev
	ruff check && ruff format --check && mypy
	clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.dev
	ruff check --fix-only && ruff format
	clang-format -i $(CXX_SOURCES)

benchmark: build $(VENV)/.benchmark $(PEER_VENV)/.installed $(if $(filter compilers,$(SECTIONS)),build-clang)
	$(PY) -m benchmarks $(SECTIONS)

include xpu.mk
