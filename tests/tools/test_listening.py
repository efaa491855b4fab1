"""The hook that speaks into TensorBoard."""

import io

import numpy as np
import pytest
import soundfile
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.tools.families.mel.family import MelFamily
from lockstep.tools.training import listening
from tests.checks import every
from tests.executor.toy import assert_identical
from tests.launch import launch
from tests.tools import runs
from tests.tools.test_synthesize import speak

pytestmark = pytest.mark.slow

ON = ["listening.utterances=1", "listening.sentences=[good morning]"]
SHORT = ["train_conf.max_steps=4", "train_conf.cv_per_step=2", "train_conf.cv_per_epoch=0"]


def events_in(folder):
    return EventAccumulator(str(folder / "tensorboard"), {"audio": 0, "images": 0}).Reload()


def heard(folder):
    events = events_in(folder).Audio("listen_sentence_1/synthesised")
    return {event.step: soundfile.read(io.BytesIO(event.encoded_audio_string))[0] for event in events}


def test_it_writes_at_each_cv_and_leaves_training_alone(speech_run, tmp_path, two_threads):
    words = [*speech_run.words, *SHORT, "model.decoder.dropout=0.1"]
    runs.fit(words, tmp_path / "off")
    runs.fit(words, tmp_path / "on", *ON)
    assert_identical(runs.weights(tmp_path / "on"), runs.weights(tmp_path / "off"))
    assert not events_in(tmp_path / "off").Tags()["audio"]

    events = events_in(tmp_path / "on")
    (tag,) = {name.partition("/")[0] for name in events.Tags()["audio"]} - {"listen_sentence_1"}
    for name in ("mel", "predicted_alignment", "searched_alignment"):
        assert [image.step for image in events.Images(f"{tag}/{name}")] == [2, 4]
    assert len(events.Audio(f"{tag}/recording")) == 1

    # The hook's voice is that of a prompt by the utterance's speaker, so the tool can say the same.
    utts = [line.split()[0] for line in (speech_run.cv / "text").read_text().splitlines()]
    prompts = [speech_run.prompt.with_stem(utt) for utt in utts if utt.split("_")[0] == tag.split("_")[1]]
    files = (tmp_path / "on").glob("epoch_*[!a].pt")
    more = ["--checkpoint", next(path for path in files if read_info(path)["step"] == 4)]
    spoken = [speak(speech_run, tmp_path / "a.wav", *more, "--prompt", prompt) for prompt in prompts]
    last = heard(tmp_path / "on")[4]
    assert any(len(wav) == len(last) and np.allclose(wav, last, atol=1e-3) for wav in spoken)


def test_a_sharded_model_says_the_same(speech_run, tmp_path):
    for parallel in ("ddp", "fsdp"):
        launch(
            runs.fit,
            2,
            [*speech_run.words, *SHORT, *ON],
            tmp_path / parallel,
            f"train_conf.parallel={parallel}",
        )
    whole, sharded = heard(tmp_path / "ddp"), heard(tmp_path / "fsdp")
    assert list(whole) == list(sharded) == [2, 4]
    assert every(np.corrcoef(whole[step], sharded[step])[0, 1] > 0.99 for step in whole)


def test_the_samples_are_one_batch_and_one_that_fails_only_warns(
    regression_run, tmp_path, caplog, monkeypatch
):
    batches, speak_many = [], MelFamily.speak_many
    monkeypatch.setattr(MelFamily, "speak_many", lambda *of: batches.append(len(of[2])) or speak_many(*of))
    more = "listening={utterances: 1, sentences: [你好, good]}", "train_conf.max_steps=1"
    runs.fit(regression_run.words, tmp_path, *more)
    assert batches == [2]
    assert "knows no symbol of '你好'" in caplog.text and (tmp_path / "best.pt").exists()
    assert "listen_sentence_2/synthesised" in events_in(tmp_path).Tags()["audio"]


@pytest.mark.parametrize(
    "owner, name", [(MelFamily, "speak_many"), (MelFamily, "leave_device"), (listening, "sample_of")]
)
def test_no_exception_in_a_sample_costs_the_save(speech_run, tmp_path, monkeypatch, caplog, owner, name):
    def fail(*_):
        raise IndexError("index 7 is out of bounds")

    monkeypatch.setattr(owner, name, fail)
    runs.fit([*speech_run.words, *SHORT, *ON], tmp_path, "train_conf.probe_memory=true")
    assert runs.weights(tmp_path, 4) and list(tmp_path.glob("state/*_step_4/part_0.json"))
    assert "at step 4, and training goes on: IndexError: index 7" in caplog.text
    assert caplog.text.count("Traceback") == 1
