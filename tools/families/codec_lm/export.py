"""The export: what `save_pretrained` writes, with the codec and the settings that `Voice` needs beside it."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

import lockstep
from lockstep.frontend.codecs import without_bars
from lockstep.frontend.speaker.weights import DEFAULT_WEIGHTS, PUBLISHED
from lockstep.models.lm.codec_lm import CodecLM
from lockstep.tools.core import exported
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.family import Family
from lockstep.tools.core.outputs import check_folder, listing_of, replace_files, scratch_for
from lockstep.tools.core.trained import MODEL_SECTIONS

log = logging.getLogger("lockstep.tools")


def export(family: Family, model: CodecLM, step: int | None, flags: Any) -> None:
    out, data, source = flags.out, family.data, family.settings.pretrained
    if flags.onnx:
        raise UsageError("codec_lm has no ONNX graphs. Leave --onnx out; transformers loads the folder.")
    if source and out.resolve() == Path(source):
        raise UsageError(f"{out} is this run's model.pretrained, which it still needs. Give another --out.")
    earlier = exported.written_files(out)
    check_folder(out, earlier)
    with scratch_for(out) as staged, without_bars():  # An export that fails leaves an earlier one as it was.
        model.lm.generation_config.pad_token_id = model.tokens.end
        model.lm.save_pretrained(staged)
        data.layout.tokenizer.save_pretrained(staged)
        for path in data.codec.files:
            (staged / exported.CODEC).mkdir(exist_ok=True)
            shutil.copyfile(path, staged / exported.CODEC / path.name)
        settings = _settings(family, step) | {"files": listing_of(staged)}
        text = json.dumps(settings, indent=1, ensure_ascii=False)
        (staged / exported.SETTINGS).write_text(text + "\n", encoding="utf-8")
        replace_files(staged, out, exported.SETTINGS, earlier)
    size = sum((out / name).stat().st_size for name in settings["files"]) / 1e6
    log.info("Wrote %s: %.1f MB, %d named voices.", out, size, len(family.speakers))


def _settings(family: Family, step: int | None) -> dict[str, Any]:
    """They name no path of this machine."""
    recipe = family.recipe.model_dump(mode="json", include=set(MODEL_SECTIONS))
    recipe["model"]["pretrained"] = recipe["model"]["pretrained"] and "."
    recipe["codec"]["weights"] = exported.CODEC if family.data.codec.files else None
    recipe["codec"]["name"] = Path(recipe["codec"]["name"]).name
    if recipe["speaker_encoder"]["weights"] not in (*PUBLISHED, "untrained"):
        recipe["speaker_encoder"]["weights"] = DEFAULT_WEIGHTS
    general = {"format_version": exported.FORMAT_VERSION, "lockstep": lockstep.__version__}
    general |= exported.rate_of(family.recipe.train_conf)
    return general | {"step": step, "recipe": recipe, "identity": family.identity(), **family.data.learnt}
