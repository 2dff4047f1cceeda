PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: setup demo test lint interop gpu-check

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/quantkit quantize $(MODEL) -o smol-int4
	$(BIN)/quantkit generate smol-int4 "Why is the sky blue?" --backend cpu
	$(BIN)/quantkit eval smol-int4 --against $(MODEL)

# Most tests use one core, so two files run at a time. OpenMP's idle threads would spin on the other's core.
test: setup
	CUDA_VISIBLE_DEVICES= OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

interop: setup
	$(BIN)/pytest interop --verbose

# It installs nothing, so that it runs without a network. For exllamav2, gptqmodel_ext/ may lie in .cache/gpu.
gpu-check: export PYTHONPATH := .cache/gpu:$(PYTHONPATH)
gpu-check:
	$(PYTHON) -c "from quantkit.backends import require_available; require_available('cuda')"
	$(PYTHON) -m pytest tests/test_gpu_kernels.py tests/test_gpu_hardware.py -k "not compile"; \
	tested=$$?; $(PYTHON) -m benchmarks.gpu && exit $$tested
