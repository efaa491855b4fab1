import functools

import pytest

from tests.cosyvoice.workshop import VARIABLE, Workshop, real_paths
from tests.launch import preload

preload("hyperpyyaml", "peft")
if real_paths():  # What the checkout is slow to import.
    preload("transformers.models.qwen2.modeling_qwen2", "diffusers.models.lora", "lightning", "hydra")
    preload("librosa.filters", "whisper", "x_transformers", "pyworld", "pandas", "matplotlib.pyplot", "gdown")


@pytest.fixture(scope="session")
def shop_of(tmp_path_factory):
    """From `stand-in`, `stand-in 3`, or a version of the real checkout."""

    @functools.cache
    def build(kind):
        if kind in ("stand-in", "stand-in 3"):
            return Workshop.build(tmp_path_factory.mktemp("stand_in"), 2 if kind == "stand-in" else 3)
        if not real_paths():
            pytest.skip(f"set {VARIABLE} to a CosyVoice checkout and Matcha-TTS, joined as in PYTHONPATH")
        return Workshop.build(tmp_path_factory.mktemp(f"version{kind}"), kind, real_paths())

    return build


@pytest.fixture(scope="session")
def stand_in(shop_of):
    return shop_of("stand-in")
