PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# Without its bytecode, each process that a test starts would compile vLLM and tunegen anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test test-vllm lint tables predictor restamp

quickstart: .venv/installed
	$(BIN)/python examples/quickstart.py

test: .venv/installed-dev
	$(BIN)/python -m pytest

# The plugin's tests, with the newest vLLM, on the CPU.
test-vllm: .venv-vllm/installed
	CUDA_VISIBLE_DEVICES= .venv-vllm/bin/python -m pytest tests/vllm_plugin

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Tunes every shipped problem on this GPU, and writes its table and trials in tuning_db/. BUDGET=2s makes it quicker.
# FROM=other.db ships what was tuned elsewhere, with no GPU.
tables: .venv/installed
	$(BIN)/python scripts/make_tables.py $(BUDGET) $(if $(FROM),--from $(FROM))
	$(MAKE) predictor

# Fits the predictor to the winners and trials in tuning_db/. It needs no GPU.
predictor: .venv/installed
	$(BIN)/python scripts/make_predictor.py

# After an edit to a template: keeps the shipped rows fresh whose binary and launch are the same. It needs no GPU.
restamp: .venv/installed
	$(BIN)/python scripts/restamp.py

# Without a GPU, torch's CUDA build is gigabytes for nothing: take the CPU build if pip has it, and NVRTC apart.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	if nvidia-smi -L >/dev/null 2>&1; then $(INSTALL) -e .; \
	else $(INSTALL) 'torch==2.13.0+cpu' 2>/dev/null; $(INSTALL) -e '.[nvrtc]'; fi
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) -e '.[dev]'
	touch $@

# vLLM without its gigabytes of GPU libraries. This environment sees the main one's packages behind its own.
.venv-vllm/installed: .venv/installed-dev tests/vllm_plugin/requirements.txt
	$(BIN)/python -m venv --clear .venv-vllm
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(.venv-vllm/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	.venv-vllm/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --no-deps -r tests/vllm_plugin/requirements.txt
	touch $@
