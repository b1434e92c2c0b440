# The targets for Intel GPUs. The Makefile includes this file.
.PHONY: build-xpu test-xpu test-xpu-oldest

# Like the wheel, the libraries are built against the oldest supported oneAPI, so that they load under every later one.
OLDEST_ONEAPI := $(CURDIR)/build/oneapi/oldest

$(OLDEST_ONEAPI)/.installed: | $(VENV)/.dev
	$(PIP) --prefix $(@D) $(addsuffix ==2026.0.0,onednn onednn-devel intel-sycl-rt intel-opencl-rt)
	touch $@

# The newest runtime that the installed torch allows.
$(VENV)/.xpu: $(VENV)/.dev
	$(PIP) "torch==$$($(PY) -c "from importlib.metadata import version; print(version('torch'))")" onednn
	touch $@

build/simulator/libresidency.so: tests/xpu/install_simulator
	$< $(@D)

build-xpu: build $(OLDEST_ONEAPI)/.installed $(VENV)/.xpu
	$(call cmake_build,host,-DQLX_ONEAPI_DIRS=$(OLDEST_ONEAPI) -DQLX_FAKE_DEVICE=ON,--target qlinear_xpu fake_device)

test-xpu: build-xpu build/simulator/libresidency.so
	$(PYTEST) $(IN_PARALLEL) --xpu

test-xpu-oldest: build-xpu build/simulator/libresidency.so
	PYTHONPATH=$$(echo $(OLDEST_ONEAPI)/lib/*/site-packages) $(PYTEST) $(IN_PARALLEL) --xpu \
	  tests/test_commands.py tests/xpu/test_simulated_gpus.py -k "check or b580"
