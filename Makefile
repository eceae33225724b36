PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
GPU := $(shell nvidia-smi -L 2>/dev/null | head -1)

.PHONY: setup test lint test-gpu demo compare

setup: .venv/.ready

# With a GPU, vLLM brings the torch that it pins. Without one, pip installs torch, so that its configured sources apply.
.venv/.ready: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv $(if $(GPU),,torch==2.13.0)
	$(INSTALL) --editable '.$(if $(GPU),[vllm])' --group dev
	touch $@

.venv/.ready-for-tests: .venv/.ready tests/vllm_cpu/install.py tests/vllm_cpu/pyproject.toml
	$(if $(GPU),,$(BIN)/python tests/vllm_cpu/install.py)
	touch $@

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: .venv/.ready-for-tests lint
	$(BIN)/pytest $(ARGS)

test-gpu: .venv/.ready
	$(BIN)/pytest -m gpu $(ARGS)

demo: .venv/.ready
	$(BIN)/abbel train demo --out runs/demo
	@echo "Before any training:"
	$(BIN)/abbel eval demo --episodes 40 --out runs/demo/eval/untrained
	@echo "After the warm start (step 0), and after GRPO:"
	$(BIN)/abbel eval --ckpts runs/demo
	$(BIN)/abbel play runs/demo

compare: .venv/.ready
	@$(BIN)/python -m benchmarks.compare $(ARGS)
