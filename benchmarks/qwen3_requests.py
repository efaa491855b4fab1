"""Speak requests through the package's own `generate`, with an export of `qwen3_tts_small` that can clone.

    python -m benchmarks.qwen3_requests EXPORT REQUESTS.jsonl DIR

Each request has an `utt`, a `text`, a `prompt` and its `prompt_text`. Lockstep only reads the prompts.
"""

import json
import sys
from pathlib import Path

import soundfile
import torch

from lockstep.tools.core.speech import Recording

RATE, MOST_FRAMES = 24000, 100


@torch.no_grad()
def speak(export: str, path: Path, folder: Path) -> None:
    from qwen_tts import Qwen3TTSModel

    tts = Qwen3TTSModel.from_pretrained(export)
    mimi, codebooks = tts.model.speech_tokenizer.model, tts.model.talker.config.num_code_groups
    requests = [json.loads(line) for line in path.read_text().splitlines()]
    heard = {}
    for name in {request["prompt"] for request in requests}:
        samples = Recording.of_file(path.parent / name).samples(RATE)
        codes = mimi.encode(samples[None, None], num_quantizers=codebooks).audio_codes[0].T
        heard[name] = codes, tts.model.extract_speaker_embedding(samples.numpy(), RATE)
    prompts, voices = zip(*(heard[request["prompt"]] for request in requests), strict=True)
    modes = {"icl_mode": [True] * len(requests), "x_vector_only_mode": [False] * len(requests)}
    torch.manual_seed(0)
    drawn = tts.model.generate(
        input_ids=tts._tokenize_texts([tts._build_assistant_text(each["text"]) for each in requests]),
        ref_ids=tts._tokenize_texts([tts._build_ref_text(each["prompt_text"]) for each in requests]),
        voice_clone_prompt={"ref_code": prompts, "ref_spk_embedding": voices, **modes},
        languages=["Auto"] * len(requests),
        **tts._merge_generate_kwargs(max_new_tokens=MOST_FRAMES),
    )[0]
    folder.mkdir(parents=True, exist_ok=True)
    for request, codes in zip(requests, drawn, strict=True):
        soundfile.write(folder / f"{request['utt']}.wav", mimi.decode(codes.T[None]).audio_values[0, 0], RATE)


if __name__ == "__main__":
    speak(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
