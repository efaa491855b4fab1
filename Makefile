PYTHON ?= python3

.PHONY: setup demo test test-quick test-f5 test-qwen3 lint gpu-check install-check

setup: .venv/installed-dev

.venv/installed: setup.py pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -e .
	touch $@

.venv/installed-dev: .venv/installed
	.venv/bin/python -m pip install -e ".[dev]"
	touch $@

demo: .venv/installed
	.venv/bin/lockstep demo

test: setup
	.venv/bin/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

test-quick: setup
	.venv/bin/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder -m "not slow"

# This makes the venv .venv/NAME, which borrows the main one's packages.
define borrowing_venv
.venv/bin/python -m venv --clear .venv/$(1)
.venv/bin/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
	> "$$(.venv/$(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
endef

# F5-TTS's venv adds only what its model and its loader import.
# All its requirements would bring gradio, and older versions of transformers and huggingface_hub.
.venv/installed-f5: .venv/installed-dev examples/f5_tts/pyproject.toml
	$(call borrowing_venv,f5)
	.venv/f5/bin/python -m pip install ema_pytorch pydub rjieba torchdiffeq x_transformers
	.venv/f5/bin/python -m pip install --no-deps f5-tts==1.1.22 -e examples/f5_tts
	touch $@

test-f5: .venv/installed-f5
	.venv/f5/bin/python -m pytest examples/f5_tts/tests

# These are the versions that the extras cosyvoice, codecs and qwen3 resolve to together, without gradio.
.venv/installed-qwen3: .venv/installed-dev
	$(call borrowing_venv,qwen3)
	.venv/qwen3/bin/python -m pip install --no-deps qwen-tts==0.1.1 sox transformers==4.57.3 accelerate==1.12.0 \
		"huggingface_hub<1" "tokenizers<0.23" "peft<0.18"
	touch $@

# The main venv's huggingface_hub names a plugin of pytest, which the older one lacks.
test-qwen3: .venv/installed-qwen3
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv/qwen3/bin/python -m pytest tests/qwen3_tts

# It installs nothing, and runs in the active environment, which may be the one for CosyVoice.
gpu-check:
	$(PYTHON) -m tests.gpu_check $(ARGS)

install-check: setup
	.venv/bin/python -m tests.installations

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
