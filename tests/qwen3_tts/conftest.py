"""The package `qwen-tts` is the oracle of these tests. It needs its own version of transformers."""

from importlib.util import find_spec

import pytest

from tests.launch import preload
from tests.qwen3_tts import parts

if find_spec("qwen_tts"):
    preload("qwen_tts", "lockstep.tools.families.qwen3_tts", "tests.qwen3_tts.parts")


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """A folder with a tiny published Base model, and the corpus `clips`."""
    if not find_spec("qwen_tts"):
        pytest.skip("needs the package qwen-tts: run `make test-qwen3`")
    root = tmp_path_factory.mktemp("qwen3")
    parts.save_clips(root / "clips")
    parts.save_published(root / "base", root / "clips")
    return root


@pytest.fixture(scope="session")
def run(root):
    """A short run in which every random choice is at work."""
    parts.fit(root, root / "run", *parts.SHORT)
    return root / "run"
