"""A tiny model in the published layout, a few clips, and the package's own calls."""

import json

import soundfile
import torch
from safetensors.torch import load_file, save_file

from benchmarks import qwen3_folder
from lockstep.frontend.audio import resample
from lockstep.tools import export
from lockstep.tools.core.networks import CPU
from lockstep.tools.core.opening import open_model
from lockstep.tools.core.options import ModelOptions
from tests.tools import runs

#: Each row is the speaker, the words of the recording, the text, the language and the instruction.
CLIPS = [
    ("alto", "hello-world", "hello", "en", ""),
    ("alto", "good-morning", "Good.", "", "Be glad."),
    ("Bass", "thank-you", "hello", "en", ""),
    ("Bass", "one-two", "Good.", "", "Be glad."),
    ("alto", "one-two", "good 12", "en", ""),
    ("Bass", "hello-world", "goodBy", "en", ""),
]
SHORT = ["model.code_noise=0.2", "model.predictor_share=0.4", "model.prompt_share=0.7", "codec.variants=2"]
SHORT += ["model.streaming_share=0.5", "data.max_frames=200", "train_conf.batches_per_step=2"]
SHORT += ["train_conf.max_steps=4", "train_conf.save_per_step=2", "hooks=[tests.tools.runs:Kill]"]
GREEDY = {"do_sample": False, "subtalker_dosample": False}


def save_published(folder, clips):
    """A random speaker encoder gives all clips nearly one vector, so this one is centred on the `clips`."""
    torch.manual_seed(0)
    qwen3_folder.write(folder, qwen3_folder.TINY, codebooks=4, spread=0.15)
    model, weights = package(folder).model, load_file(folder / "model.safetensors")
    vectors = torch.stack(
        [model.extract_speaker_embedding(*heard(path)) for path in sorted(clips.glob("*.wav"))]
    )
    gain, last = 1 / vectors.std(0), model.speaker_encoder.fc
    weights["speaker_encoder.fc.weight"] = last.weight.detach() * gain[:, None, None]
    weights["speaker_encoder.fc.bias"] = (last.bias.detach() - vectors.mean(0)) * gain
    save_file({key: value.bfloat16() for key, value in weights.items()}, folder / "model.safetensors")


def heard(path):
    """The package would read a path through librosa, which first compiles for many seconds."""
    return soundfile.read(path, dtype="float32")


def save_clips(folder):
    """They have 24 kHz, since the package and Lockstep resample in different ways."""
    folder.mkdir()
    rows = []
    for number, (speaker, words, text, language, instruct) in enumerate(CLIPS):
        samples, rate = soundfile.read(
            runs.CORPUS / f"audio/{speaker.lower()}_{words}_1.flac", dtype="float32"
        )
        soundfile.write(folder / f"{number}.wav", resample(torch.from_numpy(samples), rate, 24000), 24000)
        rows.append({"utt": f"clip{number}", "audio": f"{number}.wav", "text": text, "speaker": speaker})
        rows[-1] |= {"language": language, "instruct": instruct}
    (folder / "all.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def fit(root, model_dir, *more, source="base", kill_at=None):
    words = ["--device=cpu", "--train_data", root / "clips/all.jsonl", "listening.utterances=0"]
    words += ["--pretrained", root / source] if source else []
    settings = (
        "precision=fp32 optim_conf.lr=0.01 scheduler_conf.warmup_steps=1 loggers=[jsonl] max_epoch=null"
    )
    words += [f"train_conf.{setting}" for setting in settings.split()]
    runs.fit(list(map(str, words)), model_dir, *more, kill_at=kill_at)


def exported(run, out, *more):
    export.main(["--checkpoint", str(run), "--out", str(out), "--device=cpu", *more])
    return out


def opened(folder, *overrides):
    """The family and the model of a published folder, an export or a run."""
    trained = open_model(ModelOptions(pretrained=str(folder), overrides=overrides), CPU)
    return trained.family, trained.model()


def package(folder):
    from qwen_tts import Qwen3TTSModel

    return Qwen3TTSModel.from_pretrained(str(folder), dtype=torch.float32)


def generate(tts, text, speaker, language="Auto", instruct="", streaming=False, **more):
    """The codes of the package's own `generate`."""

    def ids(turn):
        return [tts.processor(text=turn, return_tensors="pt")["input_ids"]]

    return tts.model.generate(
        input_ids=ids(tts._build_assistant_text(text)),
        instruct_ids=ids(tts._build_instruct_text(instruct)) if instruct else None,
        languages=[language],
        speakers=[speaker],
        non_streaming_mode=not streaming,
        **{"max_new_tokens": 25, **GREEDY, **more},
    )[0][0]
