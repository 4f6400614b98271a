PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

CSRC := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test sanitize bench lint format polynomials install clean

demo: install
	$(BIN)/python -m fused_ops

test: install
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# Without the caching allocator, an access beyond a tensor is one beyond its allocation.
sanitize: install
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --tool $(or $(TOOL),memcheck) \
		$(BIN)/python -m pytest tests/test_layouts.py tests/test_sum_shapes.py tests/test_linear_shapes.py -k cuda

bench: install
	$(BIN)/python -m pytest bench --benchmark-quiet $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CSRC)

format: $(VENV)/.ready
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CSRC)

polynomials: $(VENV)/.ready
	$(BIN)/python tools/fit_polynomials.py
	$(BIN)/clang-format -i csrc/math/*.h

# Builds a wheel and installs it. Objects stay in build/, so only what changed is compiled again.
install: $(VENV)/.ready
	@echo "Building fused_ops. The first build takes a few minutes."
	@rm -rf build/lib.* build/wheel
	$(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build/wheel .
	$(BIN)/pip install --quiet --force-reinstall --no-deps build/wheel/*.whl
	@$(BIN)/python -c "import fused_ops; print(fused_ops.build_info())"

$(VENV)/.ready: requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

clean:
	rm -rf build dist src/*.egg-info src/fused_ops/*.so
