PYTHON ?= python3

.PHONY: setup demo test lint gpu-check install-check

setup: .venv/installed

.venv/installed: setup.py pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -e ".[dev]"
	touch $@

demo: setup
	.venv/bin/lockstep demo

test: setup
	.venv/bin/python -m pytest --numprocesses=2 --dist=loadfile

gpu-check: setup
	.venv/bin/python -m tests.gpu_check --out exp/gpu-check.json

install-check: setup
	.venv/bin/python -m tests.installations

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
