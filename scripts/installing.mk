# Wheels, and the tests under other versions than the pinned ones. uv finds or fetches each Python.
WHEELS := build/venv-wheels/bin
PYTHONS ?= 3.11 3.12 3.13 3.14
VERSIONS ?= lowest between newest
THIS_PYTHON := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
SOURCES := $(NATIVE) $(shell find dlhub adapters -name '*.py' -o -name '*.pyi' -o -name '*.c')
wheel_for = dist/dlhub-*-cp$(subst .,,$(1))-*.whl

.PHONY: wheels check-install check-macos test-public test-versions test-neighbours

wheels: $(PYTHONS:%=build/wheel-%)

build/wheel-%: build/venv-wheels/packages $(SOURCES) pyproject.toml setup.py
	rm -f $(call wheel_for,$*)
	$(WHEELS)/python scripts/cross_build.py wheel $*
	touch $@

check-macos: build/venv-wheels/packages
	$(WHEELS)/python scripts/cross_build.py macos

check-install: build/venv-test/ready build/wheel-$(THIS_PYTHON)
	$(TEST)/python scripts/check_install.py $(call wheel_for,$(THIS_PYTHON))

# The matrices, with none of the frameworks' private interfaces. Python then runs in each call.
test-public: build/venv-test/ready
	DLHUB_NO_PRIVATE_APIS=1 $(TEST)/pytest -q -m "not slow" -k "not runs_no_python" \
	    tests/test_convert_matrix.py tests/test_convert.py tests/test_dtypes.py tests/test_view.py \
	    tests/test_callbacks.py tests/native/test_ownership.py tests/kernels/test_calls.py \
	    tests/kernels/test_staging.py

# Each set of versions has a Python, and what it asks for beside pyproject.toml's requirements.
EXTRAS := --extra tvm --extra torch --extra jax
PYTHON_lowest := 3.11
ASKED_lowest := $(EXTRAS) --resolution lowest-direct
PYTHON_between := 3.12
ASKED_between := $(EXTRAS) torch==2.12.1
PYTHON_newest := 3.14
ASKED_newest := $(EXTRAS)
# These hold tvm-ffi below what TVM's own compiler needs.
PYTHON_neighbours := 3.11
ASKED_neighbours := --extra jax apache-tvm-ffi==0.1.11 torch==2.11.0 tilelang==0.1.16 xgrammar==0.2.9
# pandas's pin would shut out the oldest NumPy.
TEST_TOOLS := pandas $(shell grep -E requirements/pins.txt \
    -e '^(array_api_strict|hypothesis|mlx|mlx-cpu|onnxruntime|pillow|polars|pyarrow|pytest|xarray)==')

# The safe path keeps Python from importing the checkout in place of the wheel.
test-versions: $(VERSIONS:%=build/versions-%/ready)
	for set in $(VERSIONS); do \
	    PYTHONSAFEPATH=1 build/versions-$$set/bin/pytest -q -m "not slow" $(QUICK) || exit; \
	done

test-neighbours: build/versions-neighbours/ready
	PYTHONSAFEPATH=1 build/versions-neighbours/bin/pytest -q tests/neighbours/test_*.py

# The tests' own tools may not move what was asked for.
build/versions-%/packages: pyproject.toml requirements/pins.txt | build/venv-wheels/packages
	$(WHEELS)/uv venv --quiet --clear --python $(PYTHON_$*) $(@D)
	$(WHEELS)/uv pip install --python $(@D) --requirements pyproject.toml $(ASKED_$*)
	$(WHEELS)/uv pip freeze --python $(@D) > $(@D)/asked.txt
	$(WHEELS)/uv pip install --python $(@D) --quiet --constraints $(@D)/asked.txt $(TEST_TOOLS)
	touch $@

.SECONDEXPANSION:
build/versions-%/ready: build/versions-%/packages build/wheel-$$(PYTHON_$$*)
	$(WHEELS)/uv pip install --python $(@D) --quiet --reinstall-package dlhub \
	    $(call wheel_for,$(PYTHON_$*))
	touch $@
