"""This module adds tags to the tokenizer of CosyVoice 2 and 3, by a copy of its folder in the cache.

CosyVoice appends its own special tokens as it loads that folder, so a tag that was simply added there would
move their ids. The copy's tokenizer_config.json lists them all with their ids, and the tags after them.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep.executor.files import write_atomically
from lockstep.frontend.cache import cache_folder, digest, locked
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.tags import new_rows

from .config import CosyVoiceConfig, Yaml, quiet

_SETTINGS = "tokenizer_config.json"


def with_tags(yaml: Yaml, tags: Sequence[str]) -> Yaml:
    """Return the YAML whose tokenizer takes each tag for one token. The tags get spare rows of the table."""
    if not tags:
        return yaml
    if (source := yaml.text_model) is None:
        raise UsageError(
            f"model.new_tokens is for CosyVoice 2 and 3, and {yaml.path} takes no qwen_pretrain_path. Leave "
            "the key out, and the llm learns the tags as plain text."
        )
    tokenizer = _tokenizer_of(yaml.run_aside())
    known, size = tokenizer.get_vocab(), json.loads((source / "config.json").read_bytes())["vocab_size"]
    new = dict(enumerate((tag for tag in tags if tag not in known), len(tokenizer)))
    if len(tokenizer) + len(new) > size:
        raise UsageError(
            f"The llm's table has {max(0, size - len(tokenizer))} spare rows, and {len(new)} tags need one "
            "each. Take some off model.new_tokens, and the llm learns those as plain text."
        )
    added = {number: token.__getstate__() for number, token in tokenizer.added_tokens_decoder.items()}
    added |= {number: {"content": tag, "normalized": False, "special": True} for number, tag in new.items()}
    settings = json.loads((source / _SETTINGS).read_bytes()) if (source / _SETTINGS).is_file() else {}
    text = json.dumps(settings | {"added_tokens_decoder": added}, indent=2) + "\n"

    files = sorted(path.absolute() for path in source.iterdir() if path.name != _SETTINGS)
    folder = cache_folder(f"weights/{digest(list(map(str, files)), text)}", about=str(source)) / "tagged"
    with locked(folder, f"adding tags to {source}"):
        folder.mkdir(exist_ok=True)
        for path in files:
            if not (folder / path.name).is_symlink():
                (folder / path.name).symlink_to(path)
        if not (folder / _SETTINGS).is_file():
            write_atomically({folder / _SETTINGS: text})
    tagged = replace(yaml, text_model=folder)
    if _tokenizer_of(tagged.run_aside()).get_vocab() != known | {tag: number for number, tag in new.items()}:
        raise UsageError(f"The tokenizer in {source} cannot take tags without moving ids. Leave them out.")
    return tagged


def added_tokens(wrapper: object) -> list[str]:
    """Return the special tokens and tags of what `get_tokenizer` makes, if it wraps one of transformers."""
    return list(getattr(getattr(wrapper, "tokenizer", None), "added_tokens_encoder", ()))


def copy_tags(yaml: Yaml, text_model: Path) -> None:
    """Give an export's folder of the text model the tags of a YAML from `with_tags`."""
    assert yaml.text_model is not None
    write_atomically({text_model / _SETTINGS: (yaml.text_model / _SETTINGS).read_text()})


def start_rows(llm: Any, plain: CosyVoiceConfig, tagged: CosyVoiceConfig, tags: list[str], seed: int) -> None:
    """Give the tags their first rows, unless the `plain` tokenizer has them, and have LoRA train those."""
    table, size = llm.llm.model.get_input_embeddings().weight, len(_tokenizer_of(plain.values))
    ids = [number for number in _tokenizer_of(tagged.values).convert_tokens_to_ids(tags) if number >= size]
    table.data[ids] = new_rows(table[:size], len(ids), seed)
    llm.untrained_keys = [name for name, each in llm.named_parameters() if each is table]


def _tokenizer_of(values: dict[str, Any]) -> Any:
    with quiet():
        return values["get_tokenizer"]().tokenizer
