PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

CSRC := $(shell find csrc tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
PYTEST := $(BIN)/python -m pytest
IN_PARALLEL := -n auto --maxprocesses 8 --dist worksteal
SHAPE_TESTS := tests/contracts/test_layouts.py tests/operators/test_*_shapes.py
BENCH_JSON ?= build/bench.json

# Builds a wheel of one kind into build/<kind>-wheel. Objects stay, so only changes are compiled.
define build_wheel
	@rm -rf build/$(1)*/lib.* build/$(1)-wheel
	@FUSED_OPS_BUILD=$(1) tools/build_wheel.sh build/$(1)-wheel
endef

.PHONY: demo test install wheel manylinux sdist check-installs asan sanitize bench check-speed \
	figures sweeps site lint format polynomials clean

demo: install
	$(BIN)/python -m fused_ops

test: install $(VENV)/.test
	$(PYTEST) $(IN_PARALLEL) $(ARGS)

# With WHEEL=<file>, this and every target that needs it use that wheel instead of a new one.
install: $(VENV)/.build
ifndef WHEEL
	$(call build_wheel,native)
endif
	$(BIN)/pip install --quiet --force-reinstall --no-deps $(or $(WHEEL),build/native-wheel/*.whl)
	@$(BIN)/python -c "import fused_ops; print(fused_ops.build_info())"

# Every model of the libraries, of which the tests take a sample. A changed result fails it.
sweeps: install $(VENV)/.test
	set -e; for sweep in tests/support/transformers_*.py tests/support/vision_models.py; do \
		$(BIN)/python $$sweep; done

wheel: $(VENV)/.release
	$(call build_wheel,release)
	$(BIN)/python tools/check_wheel.py build/release-wheel/*.whl
	$(BIN)/abi3audit --strict --summary build/release-wheel/*.whl
	mkdir -p dist && cp build/release-wheel/*.whl dist/

# The tag follows from the machine's glibc, so releases run this in a manylinux container.
manylinux: wheel
	$(BIN)/auditwheel repair --exclude libtorch_cpu.so --wheel-dir dist build/release-wheel/*.whl

sdist: $(VENV)/.release
	$(BIN)/python -m build --sdist --no-isolation

check-installs: sdist
	PYTHON=$(PYTHON) tools/check_installs.sh $(WHEEL)

# libstdc++ must be there before the sanitizer looks for the function that throws exceptions.
asan: $(VENV)/.test
	$(call build_wheel,asan)
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/asan-site build/asan-wheel/*.whl
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:malloc_context_size=2 PYTHONPATH=build/asan-site CUDA_VISIBLE_DEVICES= \
		$(PYTEST) $(IN_PARALLEL) --capture=sys \
		$(SHAPE_TESTS) $(addprefix tests/contracts/test_,properties.py errors.py) $(ARGS)
	FUSED_OPS_TEST_CXXFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all" \
		$(PYTEST) $(IN_PARALLEL) tests/native -k launch_plans

# Without the caching allocator, an access beyond a tensor is one beyond its allocation.
sanitize: install $(VENV)/.test
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --tool $(or $(TOOL),memcheck) \
		$(PYTEST) $(SHAPE_TESTS) -k cuda

bench: install $(VENV)/.test
	@mkdir -p $(dir $(BENCH_JSON))
	$(PYTEST) bench --benchmark-quiet --benchmark-json $(BENCH_JSON) $(ARGS)

check-speed: $(VENV)/.test
	$(BIN)/python bench/regressions.py $(BENCH_JSON)

figures: $(VENV)/.test
	$(BIN)/python bench/figures.py $(ARGS)

site: $(VENV)/.site
	rm -rf build/manual && mkdir -p build/manual
	cp -r README.md CHANGELOG.md LICENSE docs examples build/manual
	$(BIN)/mkdocs build

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CSRC)

format: $(VENV)/.lint
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CSRC)

polynomials: $(VENV)/.lint
	$(BIN)/python tools/fit_polynomials.py
	$(BIN)/clang-format -i csrc/math/*.h

# Each target installs only the requirements that it needs. PINS adds others, such as torch==2.11.0.
$(VENV)/.test $(VENV)/.lint $(VENV)/.release: | $(VENV)/.build
$(VENV)/.%: requirements/%.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -r $< $(PINS)
	touch $@

clean:
	rm -rf build dist src/*.egg-info src/fused_ops/*.so
