"""Within a fine-tune, frozen models are loaded once, and the cache has what they have returned."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from lockstep.frontend.cache_entries import list_entries
from lockstep.frontend.speaker.encoder import RATE, SpeakerEncoder
from lockstep.frontend.speaker.onnx_network import _PROBE, open_session
from lockstep.loaded_models import keeping_models, loaded_once, move_models_to_cpu
from lockstep.tools.core.networks import CPU
from lockstep.tools.core.speech import Recording
from lockstep.tools.scoring.metric_cache import cached, caching_metrics, uncached
from lockstep.tools.scoring.metric_models import Clip, MetricModels


def tiny_recognizer(folder, **settings):
    transformers = pytest.importorskip("transformers")
    from tests.tools.test_metric_models import WAV2VEC2, saved

    saved(folder, transformers.AutoModelForCTC, "wav2vec2", **WAV2VEC2 | settings)
    (folder / "normalizer.json").write_text("{}")
    return folder


@contextmanager
def a_finetune(cache):
    with keeping_models(), caching_metrics(str(cache), CPU):
        yield


def test_a_result_from_the_cache_is_never_that_of_other_inputs(tmp_path):
    asr, cache = str(tiny_recognizer(tmp_path / "asr")), tmp_path / "cache"
    first, second, third = torch.randn(3, RATE // 2, generator=torch.Generator().manual_seed(0)) / 9
    clip = Clip(first, RATE, "good", "en", Recording("prompt", audio=(second, RATE)))
    encoder = SpeakerEncoder.load("untrained")

    def new_files(clips, language=None):
        """Also check that the cache gives what the models give without it."""
        known = {*cache.glob("metrics/*.json")}
        expected = MetricModels(["wer", "similarity"], asr, language).measure(clips, lambda: encoder)
        with a_finetune(cache):
            assert (
                MetricModels(["wer", "similarity"], asr, language).measure(clips, lambda: encoder) == expected
            )
        return len({*cache.glob("metrics/*.json")} - known)

    assert (new_files([clip]), new_files([clip])) == (2, 0)
    assert new_files([replace(clip, samples=third)]) == new_files([clip, replace(clip, samples=third)]) == 2
    assert new_files([replace(clip, text="no")]) == new_files([clip], "de") == 1
    assert new_files([replace(clip, prompt=Recording("prompt", audio=(third, RATE)))]) == 1
    tiny_recognizer(tmp_path / "asr", intermediate_size=8)
    assert new_files([clip]) == 1
    assert [entry.kind for entry in list_entries(cache)] == ["metrics"]


def test_a_trial_a_damaged_file_and_a_cache_without_room_compute_again(tmp_path):
    numbers = iter(range(9))

    def result():
        return cached(lambda: "the same", lambda: [next(numbers)])

    with a_finetune(tmp_path):
        assert result() == result() == [0]
        with uncached():
            assert result() == [1]
        (path,) = tmp_path.glob("metrics/*.json")
        path.write_text("[")
        assert result() == result() == [2]
    with a_finetune(path):  # No folder can be made in a file.
        assert (result(), result()) == ([3], [4])


def test_models_are_shared_only_within_the_block():
    def model():
        return loaded_once(lambda: "key", object)

    with keeping_models():
        assert (kept := model()) is model()
    assert model() is not kept


def test_the_copies_of_an_onnx_file_share_a_session(tmp_path):
    pytest.importorskip("onnxruntime")
    paths = [tmp_path / name for name in ("source.onnx", "export.onnx", "other.onnx")]
    for path, content in zip(paths, (_PROBE, _PROBE, _PROBE.replace(b"x", b"z")), strict=True):
        path.write_bytes(content)
    with keeping_models():
        source, export, other = map(open_session, paths)
    assert source is export and other.get_inputs()[0].name == "z"


@pytest.mark.gpu
def test_kept_models_leave_the_gpu():
    with keeping_models():
        encoder = SpeakerEncoder.load("untrained").cuda()
        move_models_to_cpu()
    assert encoder.device == CPU
