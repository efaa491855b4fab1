"""This module loads the language model and its tokenizer. No code that their files name is run."""

import copy
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lockstep.conf.loader import RecipeError, nearest
from lockstep.executor.checkpoint.weights_files import load_weights, some_of
from lockstep.frontend.codecs import without_bars
from lockstep.frontend.corpus.signatures import file_signature
from lockstep.models.lm.codec_lm import CodecLM
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.tags import new_rows

from .layouts import LAYOUTS, Layout
from .settings import CodecLmSettings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Tags = tuple[str, ...]

#: Keys of a configuration that would fetch or name code.
_CODE_KEYS = ("auto_map", "attn_implementation", "experts_implementation")
_NEEDED = "transformers>=4.57.3"


def _transformers() -> Any:
    try:
        import transformers
        from transformers.utils.versions import require_version

        require_version(_NEEDED)
    except ImportError as error:
        raise UsageError(f"codec_lm needs: pip install '{_NEEDED}' ({error})") from None
    return transformers


@contextmanager
def _explained(what: str, advice: str) -> Iterator[None]:
    _transformers()
    with without_bars():
        try:
            yield
        except Exception as error:  # The hub and the library fail in many ways.
            raise UsageError(f"Cannot {what}: {' '.join(str(error).split())[:300]}\n{advice}") from None


def _loading(source: str) -> AbstractContextManager[None]:
    return _explained(
        f"load {source}",
        "Set model.pretrained to the folder or the Hugging Face id of a causal language model that "
        "transformers has the code of.",
    )


def is_causal_lm(folder: Path) -> bool:
    """Return whether a folder's config.json names a causal language model."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        classes = json.loads((folder / "config.json").read_bytes())["architectures"]
        return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in classes)
    return False


def is_orpheus(folder: Path) -> bool:
    """Return whether a model's tokenizer has Orpheus's tokens for audio codes."""
    with suppress(OSError):
        return b'"<custom_token_28681>"' in (folder / "tokenizer.json").read_bytes()
    return False


def published_layout(source: str, name: str, slots: int, size: int, tags: Tags = ()) -> Layout:
    files = sorted(Path(source).glob("*")) if Path(source).is_dir() else []
    stamps = tuple(file_signature(str(path)) for path in files)
    return _published_layout(source, name, slots, size, tags, stamps)


@lru_cache(maxsize=2)  # `score` opens a family for each checkpoint.
def _published_layout(
    source: str, name: str, slots: int, size: int, tags: Tags, _stamps: tuple[int, ...]
) -> Layout:
    with _loading(source):
        tokenizer = _transformers().AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if not tokenizer.encode("a", add_special_tokens=False):
            raise ValueError("it has no tokenizer")
    return LAYOUTS[name](tokenizer, slots, size, tags)


def published_config(source: str) -> dict[str, Any]:
    """Return the configuration as it stands in config.json, for a run to keep."""
    with _loading(source):
        config = _transformers().PretrainedConfig.get_config_dict(source)[0]
        if "model_type" not in config or "quantization_config" in config:
            raise ValueError("its weights are quantised" if config else "it has no config.json")
    return _without_code(config)


def learn_tokenizer(texts: Iterable[str], size: int) -> str:
    """Return the tokenizer.json of a byte-level BPE, so that no text has an unknown symbol."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=10, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return json.dumps(json.loads(tokenizer.to_str()), separators=(",", ":"))


@lru_cache(maxsize=2)
def learnt_layout(content: str, name: str, slots: int, size: int, tags: Tags = ()) -> Layout:
    from tokenizers import Tokenizer

    tokenizer = _transformers().PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(content))
    return LAYOUTS[name](tokenizer, slots, size, tags)


def configuration(
    settings: CodecLmSettings, published: Mapping[str, Any], layout: Layout
) -> "PreTrainedConfig":
    """Return `model.config` over the `published` one, with room for the layout's tokens."""
    auto, values = _transformers().AutoConfig, _without_code(copy.deepcopy({**published, **settings.config}))
    with _explained("use model.config", "Correct it, by the configuration class of its model_type."):
        usual = auto.for_model(values["model_type"])
        config = auto.for_model(**values)
    known = {*usual.to_dict(), *usual.attribute_map, *published, "head_dim", "rope_theta"} - {"vocab_size"}
    for key in sorted(settings.config.keys() - known):
        guess = nearest(key, known)
        hint = f"Did you mean {guess}?" if guess else "Leave it out."
        raise RecipeError(f"model.config.{key} cannot be set for {values['model_type']}. {hint}")
    text = config.get_text_config()
    text.vocab_size = max(len(layout.tokenizer), text.vocab_size if settings.pretrained else 0)
    if not settings.pretrained:  # The defaults are ids of another tokenizer.
        text.bos_token_id = text.pad_token_id = None
    text.eos_token_id = layout.tokens.end
    return config


def context_of(config: "PreTrainedConfig") -> float:
    """Return the most tokens in a sequence."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or float("inf")


def build(settings: CodecLmSettings, config: "PreTrainedConfig", layout: Layout) -> CodecLM:
    """Build the model. Pretrained weights are left unset, since filling billions of them takes minutes."""
    from transformers import AutoModelForCausalLM

    try:
        from transformers.initialization import no_init_weights
    except ImportError:  # Its place before version 5.
        from transformers.modeling_utils import no_init_weights  # type: ignore[attr-defined, no-redef]

    with (
        _explained(f"build a causal language model of the type {config.model_type}", "Check `model`."),
        no_init_weights() if settings.pretrained else nullcontext(),
    ):
        lm = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False
        )
    lm.tie_weights()
    if settings.activation_checkpointing:
        with _explained("use model.activation_checkpointing", "Turn it off."):
            # The second is its older name.
            enable = getattr(lm, "activation_checkpointing_enable", None) or lm.gradient_checkpointing_enable
            enable({"use_reentrant": False})
    return CodecLM(lm, layout.tokens, valid_only=settings.loss_over == "valid")


def load(model: CodecLM, source: str, new: range = range(0), seed: int = 0) -> None:
    """Put the weights of a folder or an id into a model, whole or sharded. The tokens `new` get new rows."""
    with _loading(source):
        theirs, found = _transformers().AutoModelForCausalLM.from_pretrained(
            source, dtype="auto", trust_remote_code=False, output_loading_info=True
        )
        if found["missing_keys"]:
            raise ValueError(f"its weights lack {some_of(sorted(found['missing_keys']))}")
        if len(theirs.get_input_embeddings().weight) < new.start:
            raise ValueError("its tokenizer has more tokens than its model")
    weights = {f"lm.{key}": value for key, value in theirs.state_dict(keep_vars=True).items()}
    own, grown = model.state_dict(), dict[int, Tensor]()
    model.untrained_keys = list(model.growing_keys) if new else []
    for key in model.untrained_keys:
        if (table := id(weights[key])) not in grown:  # Tied tables are one.
            old = weights[key].detach().float()[: new.start]  # Any spare rows have never been trained.
            grown[table] = torch.cat([old, new_rows(old, len(own[key]) - len(old), seed + len(grown))])
    weights = {key: grown.get(id(value), value.detach()) for key, value in weights.items()}
    load_weights(model, weights, Path(source))


def start_rows(model: CodecLM, ids: list[int]) -> None:
    """Give new tokens their first rows, for a run that starts from a checkpoint whose tables lack them."""
    model.untrained_keys, weights = list(model.growing_keys), model.state_dict()
    spread = getattr(model.lm.config.get_text_config(), "initializer_range", 0.02)
    for table in map(weights.__getitem__, model.growing_keys):
        table[ids] = spread * torch.randn(len(ids), *table.shape[1:])


def _without_code(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_code(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if key not in _CODE_KEYS and not str(key).startswith("_"))
    return {key: _without_code(value[key]) for key in kept}
