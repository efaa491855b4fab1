import io
import json
import random
from pathlib import Path

import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
import torchaudio
from torch.nn.utils.rnn import pad_sequence


def _replaced(*_, **__):
    raise AssertionError("Lockstep does this itself")


def parquet_opener(sources, mode):
    for source in sources:
        yield from pq.read_table(source["src"]).to_pylist()


def shuffle(rows, mode):
    _replaced()


def batch(rows, mode, batch_type="dynamic", batch_size=4, max_frames_in_batch=100):
    _replaced()


def byte_tokenizer():
    return lambda text: list(text.encode())


def tokenize(rows, mode, token_path=None):
    table = json.loads(Path(token_path, "vocab.json").read_text()) if token_path else range(256)
    for row in rows:
        texts = {key: row[key].encode() for key in ("text", "instruct") if key in row}
        yield row | {f"{key}_token": [table[byte] for byte in text] for key, text in texts.items()}


def filter(rows, mode, min_length=0, max_length=1000, token_min_length=1, token_max_length=50):
    for row in rows:
        wav, rate = torchaudio.load(io.BytesIO(row["audio_data"]))
        fits = min_length <= 100 * wav.shape[1] / rate <= max_length
        if fits and token_min_length <= len(row["text_token"]) <= token_max_length:
            yield row | {"speech": wav, "sample_rate": rate}


def resample(rows, mode, resample_rate, min_sample_rate=16000):
    for row in rows:
        if row["sample_rate"] >= min_sample_rate:
            wav = torchaudio.functional.resample(row["speech"], row["sample_rate"], resample_rate)
            yield row | {"speech": wav, "sample_rate": resample_rate}


def truncate(rows, mode, truncate_length):
    for row in rows:
        start = random.randrange(row["speech"].shape[1] - truncate_length)
        yield row | {"speech": row["speech"].narrow(1, start, truncate_length)}


def band_energies(wav, hop, bands=8):
    frames = wav.unfold(1, hop, hop)
    return F.adaptive_avg_pool1d(torch.fft.rfft(frames).abs(), bands).log1p().transpose(1, 2)


def compute_fbank(rows, mode, feat_extractor, num_frames=1):
    for row in rows:
        wav = F.pad(row["speech"], (0, -row["speech"].shape[1] % num_frames))
        yield row | {"speech": wav, "speech_feat": feat_extractor(wav)[0].T}


def compute_whisper_fbank(rows, mode):
    return (row | {"whisper_feat": row["speech_feat"]} for row in rows)


def parse_embedding(rows, mode):
    for row in rows:
        keys = ("utt_embedding", "spk_embedding")
        yield row | {key: F.normalize(torch.tensor(row[key], dtype=torch.float32), dim=0) for key in keys}


def padding(groups, mode, use_spk_embedding, gan=False, dpo=False):
    for rows in groups:
        rows = sorted(rows, key=lambda row: -row["speech"].shape[1])
        made = {"utts": [row["utt"] for row in rows]}
        optional = [key for key in ("speech_token", "whisper_feat", "instruct_token") if key in rows[0]]
        for key in [
            "text_token",
            "speech_feat",
            *optional,
            *["speech"] * gan,
            *["reject_speech_token"] * dpo,
        ]:
            values = [torch.as_tensor(row[key][0] if key == "speech" else row[key]) for row in rows]
            made[key], made[f"{key}_len"] = (
                pad_sequence(values, True),
                torch.tensor([*map(len, values)]).int(),
            )
        chosen = "spk_embedding" if use_spk_embedding else "utt_embedding"
        yield made | {"embedding": torch.stack([row[chosen] for row in rows])}
