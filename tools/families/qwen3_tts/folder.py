"""This module reads and writes a model's folder in the package's layout. No code that it names is run."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save_file
from torch import Tensor

from lockstep.conf.loader import RecipeError, leaves, nearest, nested
from lockstep.tools.core import exported
from lockstep.tools.core.errors import UsageError

#: This is the content of a JSON file.
Config = dict[str, Any]

CONFIG, GENERATION = "config.json", "generation_config.json"
#: An export that the package cannot clone with keeps the speaker encoder here, for Lockstep.
SPEAKER_ENCODER = f"speaker_encoder/{exported.MODEL}"
ENCODER_PREFIX = "speaker_encoder."
CODE_TABLE, TEXT_TABLE = "talker.model.codec_embedding.weight", "talker.model.text_embedding.weight"
#: The talker's table ends in so many rows that are no codes. `generate` counts on that number.
CONTROL_ROWS = 1024
_CONTROLS = ("eos_token", "pad", "bos", "think", "nothink", "think_bos", "think_eos")
#: The sizes of the 0.6B's layers, which `model.config` changes for a new model.
_LAYERS = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
_LAYERS |= {"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1_000_000}


def is_model(folder: Path) -> bool:
    with suppress(UsageError):
        return read_json(folder / CONFIG).get("model_type") == "qwen3_tts"
    return False


def read_json(path: Path) -> Config:
    try:
        if not isinstance(content := json.loads(path.read_bytes()), dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot read {path} ({error}). Set model.pretrained to a whole folder of Qwen3-TTS."
        ) from None
    return content


def read_config(folder: Path, changes: Config) -> Config:
    """Return a folder's configuration, with `changes` over its talker's."""
    config = read_json(folder / CONFIG)
    talker = config.get("talker_config")
    if not isinstance(talker, dict) or not {"code_predictor_config", "num_code_groups"} <= talker.keys():
        raise UsageError(f"{folder / CONFIG} describes no talker. Download the model again.")
    voices = {key: talker.get(key) or {} for key in ("spk_id", "spk_is_dialect", "codec_language_id")}
    return config | {"talker_config": _changed(talker | voices, changes)}


def new_config(changes: Config, codebooks: int, size: int, text_ids: Mapping[str, int]) -> Config:
    """Return the configuration of a new model, for codebooks of `size` and a tokenizer's vocabulary."""
    predictor = _LAYERS | {"num_hidden_layers": 5}
    talker = _changed(
        {**_LAYERS, "num_hidden_layers": 28, "text_hidden_size": 2048, "code_predictor_config": predictor},
        changes,
    )
    talker["code_predictor_config"] |= {"vocab_size": size, "num_code_groups": codebooks}
    rope = {"rope_type": "default", "interleaved": True, "mrope_section": [talker["head_dim"] // 2, 0, 0]}
    talker |= {f"codec_{name}_id": size + number for number, name in enumerate(_CONTROLS)}
    talker |= {"vocab_size": size + CONTROL_ROWS, "text_vocab_size": len(text_ids), "rope_scaling": rope}
    talker |= {"num_code_groups": codebooks, "spk_id": {}, "spk_is_dialect": {}, "codec_language_id": {}}
    encoder = {"enc_dim": talker["hidden_size"], "enc_channels": [32, 32, 32, 32, 96]}
    return {
        "model_type": "qwen3_tts",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_type": "base",
        "tts_model_size": "custom",
        **{f"{name}_token_id": text_ids[f"<|{name}|>"] for name in ("im_start", "im_end")},
        **{f"tts_{name}_token_id": text_ids[f"<tts_{name}>"] for name in ("pad", "bos", "eos")},
        "talker_config": talker,
        "speaker_encoder_config": encoder | {"enc_attention_channels": 16, "enc_se_channels": 16},
    }


def _changed(talker: Mapping[str, Any], changes: Config) -> Config:
    known, given = leaves(talker), leaves(changes)
    for key in sorted(given.keys() - known.keys()):
        guess = nearest(".".join(key), map(".".join, known))
        hint = f"Did you mean {guess}?" if guess else "Leave it out."
        raise RecipeError(f"model.config.{'.'.join(key)} cannot be set. {hint}")
    for key, value in given.items():
        if isinstance(known[key], int | float) and not isinstance(value, int | float):
            raise RecipeError(f"model.config.{'.'.join(key)} must be a number, and is {value!r:.80}.")
    return nested(known | given)


def read_weights(folder: Path, prefix: str) -> dict[str, Tensor]:
    """Return the weights whose keys begin with `prefix`. They are mapped from their file, and not copied."""
    is_apart = prefix == ENCODER_PREFIX and (folder / SPEAKER_ENCODER).is_file()
    weights = exported.read_tensors(folder / (SPEAKER_ENCODER if is_apart else exported.MODEL))
    return {key: value for key, value in weights.items() if key.startswith(prefix)}


def read_voices(folder: Path, config: Config) -> dict[str, np.ndarray]:
    """Return the vector of each voice that a folder names."""
    if not (rows := config["talker_config"]["spk_id"]):
        return {}
    table = read_weights(folder, CODE_TABLE)[CODE_TABLE]
    return {name: table[row].float().numpy() for name, row in rows.items()}


def free_rows(config: Config) -> list[int]:
    """Return the rows of the talker's table that stand for no code, mark, voice or language."""
    talker = config["talker_config"]
    taken = {*talker["spk_id"].values(), *talker["codec_language_id"].values()}
    taken |= {talker[f"codec_{name}_id"] for name in _CONTROLS}
    return [row for row in range(talker["vocab_size"])[-CONTROL_ROWS:] if row not in taken]


def with_voices(config: Config, names: Collection[str]) -> Config:
    """Return the configuration in which just these names have a row each. A known name keeps its own."""
    talker, names = config["talker_config"], [name.lower() for name in names]
    rows = {name: row for name, row in talker["spk_id"].items() if name in names}
    free = free_rows({"talker_config": talker | {"spk_id": rows}})
    rows |= {name: free.pop() for name in names if name not in rows}
    dialects = {name: talker["spk_is_dialect"].get(name, False) for name in rows}
    return config | {"talker_config": talker | {"spk_id": rows, "spk_is_dialect": dialects}}


def write_json(path: Path, content: Config) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


def write_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    path.parent.mkdir(exist_ok=True)
    save_file({key: value.cpu().contiguous() for key, value in weights.items()}, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read it.
