PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
GPU := $(shell nvidia-smi -L 2>/dev/null | head -1)

.PHONY: setup test lint test-gpu soak demo compare study paper

setup: .venv/.ready

# With a GPU, vLLM brings the torch that it pins. Without one, pip installs torch, so that its configured sources apply.
.venv/.ready: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv $(if $(GPU),,torch==2.13.0)
	$(INSTALL) --editable '.$(if $(GPU),[vllm])' --group dev
	touch $@

.venv/.ready-for-tests: .venv/.ready tests/vllm_cpu/install.py tests/vllm_cpu/pyproject.toml
	$(if $(GPU),,$(BIN)/python tests/vllm_cpu/install.py)
	$(INSTALL) reasoning-gym==0.1.23
	$(INSTALL) --no-deps gem-llm==0.1.0  # Its own pins would downgrade vLLM's.
	touch $@

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

test: .venv/.ready-for-tests lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-gpu: .venv/.ready
	$(BIN)/pytest -m gpu $(ARGS)

SEED ?= 1

soak: .venv/.ready
	$(BIN)/pytest tests/soak --soak $(SEED) $(ARGS)

demo: .venv/.ready
	$(BIN)/abbel study remember --workers 1 --out runs/remember $(ARGS)
	$(BIN)/abbel play runs/remember/belief-seed0

compare: .venv/.ready
	@$(BIN)/python -m benchmarks.compare $(ARGS)

SEEDS ?= 1 2 3
STUDY ?= study-full study-abbel study-abbel-domain
PAPER ?= lock-full lock-full-beliefs lock-abbel lock-abbel-domain

study: .venv/.ready
	$(BIN)/abbel study $(STUDY) --seeds "$(SEEDS)" --out runs/study $(ARGS)

paper: .venv/.ready
	$(BIN)/abbel study $(PAPER) --seeds "$(SEEDS)" --out runs/paper $(ARGS)
	$(BIN)/abbel report runs/paper/*-seed* --out runs/paper/report --published recipes/lock/published.csv
