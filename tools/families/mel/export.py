"""What `lockstep export` does: one folder that speaks anywhere, and names no path of this machine."""

import json
import logging
from pathlib import Path
from typing import Any

from safetensors.torch import save

import lockstep
from lockstep.frontend.errors import DataError
from lockstep.frontend.speaker.weights import DEFAULT_WEIGHTS, PUBLISHED, locate, read_state
from lockstep.tools.core import exported
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.outputs import check_folder, listing_of, replace_files, scratch_for
from lockstep.tools.core.trained import MODEL_SECTIONS
from lockstep.tools.core.voices import prompt_encoder

from .family import MelFamily

log = logging.getLogger("lockstep.tools")


def export(family: MelFamily, model: Any, step: int | None, args: Any) -> None:
    out: Path = args.out
    earlier = exported.written_files(out)
    check_folder(out, earlier)
    if args.onnx:
        from .onnx_export import check_graphs, require_onnx, write_graphs

        require_onnx()
    parts = {exported.MODEL: model.state_dict()}
    if (network := getattr(family.vocoder, "correction", family.vocoder)) is not None:
        parts[exported.VOCODER] = network.state_dict()
    encoder = None if args.no_speaker_encoder else _speaker_encoder(family)
    graphs = {exported.SPEAKER_GRAPH: encoder} if encoder and encoder.suffix.lower() == ".onnx" else {}
    if encoder and not graphs:
        parts[exported.SPEAKER_ENCODER] = read_state(encoder)

    with scratch_for(out) as staged:  # An export that fails leaves an earlier one as it was.
        for name, tensors in parts.items():
            (staged / name).write_bytes(save({key: value.contiguous() for key, value in tensors.items()}))
        for name, path in graphs.items():
            (staged / name).write_bytes(path.read_bytes())
        if args.onnx:
            write_graphs(staged, model, family)
        settings = _settings(family, step, {*parts, *graphs}) | {"files": listing_of(staged)}
        text = json.dumps(settings, indent=1, ensure_ascii=False)
        (staged / exported.SETTINGS).write_text(text + "\n", encoding="utf-8")
        if args.onnx:
            check_graphs(staged, model, family)
        replace_files(staged, out, exported.SETTINGS, earlier)
    size = sum((out / name).stat().st_size for name in settings["files"]) / 1e6
    log.info("Wrote %s: %.1f MB, %d named voices.", out, size, len(family.speakers))


def _speaker_encoder(family: MelFamily) -> Path | None:
    """The CAM++ weights that prompts need, where the model was trained with a file of them."""
    recipe = family.recipe
    config = recipe.speaker_encoder
    if not family.takes_embedding:
        return None
    learnt = family.data.learnt["speaker_encoder"]
    if learnt["identity"] == "stored" and "shard" not in learnt:
        log.info("The export will take no prompts. For those, give a training shard as --stored_embeddings.")
        return None
    try:
        prompt_encoder(family.data)
        return None if config.weights == "untrained" else locate(config.weights, recipe.data.cache_dir)
    except (DataError, UsageError) as error:
        raise UsageError(
            f"{error}\nOr add --no_speaker_encoder, to export the named voices alone."
        ) from error


def _settings(family: MelFamily, step: int | None, files: set[str]) -> dict[str, Any]:
    recipe = family.recipe.model_dump(mode="json", include=set(MODEL_SECTIONS))
    recipe["synthesis"]["vocoder"] = exported.VOCODER if exported.VOCODER in files else "griffin_lim"
    encoder = recipe["speaker_encoder"]
    if own := files & {exported.SPEAKER_ENCODER, exported.SPEAKER_GRAPH}:
        encoder["weights"] = own.pop()
    elif encoder["weights"] not in (*PUBLISHED, "untrained"):
        encoder["weights"] = DEFAULT_WEIGHTS
    if recipe["text"]["tokenizer"]:
        recipe["text"]["tokenizer"] = "<in the vocabulary>"
    learnt = dict(family.data.learnt)
    if "speaker_encoder" in learnt:
        learnt["speaker_encoder"] = {k: v for k, v in learnt["speaker_encoder"].items() if k != "shard"}
    return {
        "format_version": exported.FORMAT_VERSION,
        "lockstep": lockstep.__version__,
        "step": step,
        "recipe": recipe,
        **exported.rate_of(family.recipe.train_conf),
        "identity": family.identity(),
        **learnt,
        "vocabulary": family.data.vocabulary.to_dict(),
    }
