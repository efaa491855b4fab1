"""`lockstep export --pretrained`: a copy of a CosyVoice model's folder, with trained parts in place."""

import json
import logging
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lockstep.executor.checkpoint.weights_files import read_weights, some_of
from lockstep.executor.files import write_atomically
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.outputs import (
    Listing,
    check_folder,
    files_in,
    listing_of,
    replace_files,
    scratch_for,
)
from lockstep.tools.core.runs import read_any_info, resolved

from .parts import with_present_names

log = logging.getLogger("lockstep.tools")

FORMAT_VERSION = 1
MANIFEST = "lockstep_export.json"
PARTS = ("llm", "flow", "hift")
#: Besides the files that are named after it: what else is made of a part's weights.
_DERIVED = {"llm": ("vllm",), "hift": ("hifigan.pt",)}

Weights = dict[str, Any]


def export(args: Any) -> None:
    """It runs no YAML: a checkpoint is the part whose keys and shapes it has."""
    source, out = args.pretrained, args.out
    if missing := [f"{part}.pt" for part in PARTS if not (source / f"{part}.pt").is_file()]:
        raise UsageError(
            f"{source} lacks {', '.join(missing)}. Give a CosyVoice model's folder as --pretrained."
        )
    paths = [resolved(path) for path in args.checkpoint]
    earlier = _written_files(out, source)
    _check_out(out, [source, *paths], earlier)
    originals = {part: _shipped(read_weights(source / f"{part}.pt")[0]) for part in PARTS}
    parts: dict[str, tuple[Path, Weights]] = {}
    for path in paths:
        part, weights = _identified(path, originals, source)
        if part in parts:
            raise UsageError(f"{parts[part][0]} and {path} are both the {part}. Give one of them.")
        parts[part] = path, weights
    with scratch_for(out) as staged:  # An export that fails leaves an earlier one as it was.
        stale = _write(staged, source, parts)
        replace_files(staged, out, MANIFEST, earlier)
    for part, (path, _) in parts.items():
        log.info("%s is %s.", out / f"{part}.pt", path)
    if stale:
        log.info("Left out, since they were made of the old weights: %s.", ", ".join(stale))


def _written_files(out: Path, source: Path) -> Listing | None:
    """What an earlier export has put into `out`, beside its manifest. None if it is no export."""
    try:
        manifest = json.loads((out / MANIFEST).read_bytes())
        if "checksums" in manifest:
            return dict(manifest["checksums"])
        # Only the names at the top are known. What its folders held is what those of `source` hold.
        names = [name for name in manifest["files"] if not (out / name).is_dir()]
        names += [name for name in files_in(source) if name.partition("/")[0] in manifest["files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return dict.fromkeys(names)


def _check_out(out: Path, inputs: list[Path], earlier: Listing | None) -> None:
    target = out.resolve()
    for path in inputs:
        if path.resolve().is_relative_to(target) or target.is_relative_to(path.resolve()):
            raise UsageError(
                f"--out {out} overlaps {path}, which is never changed. Give a folder of its own."
            )
    check_folder(out, earlier)
    # CosyVoice would load what it has made of the old weights, such as a TensorRT plan.
    if added := sorted({*files_in(out)} - {*(earlier or ()), MANIFEST}):
        raise UsageError(
            f"{out} has gained {some_of(added)} since its export. Move that away, or change --out."
        )


def _shipped(weights: Mapping[str, Any]) -> Weights:
    """Of a GAN, the generator under its own keys."""
    if not any(key.startswith("generator.") for key in weights):
        return dict(weights)
    return {
        key.removeprefix("generator."): value
        for key, value in weights.items()
        if key.startswith("generator.")
    }


def _identified(path: Path, originals: dict[str, Weights], source: Path) -> tuple[str, Weights]:
    weights = _shipped(read_weights(path)[0])

    def layout(of: Weights) -> dict[str, Any]:
        return {key: tuple(getattr(value, "shape", ())) for key, value in with_present_names(of).items()}

    own, layouts = layout(weights), {part: layout(original) for part, original in originals.items()}
    part = max(PARTS, key=lambda each: len(own.keys() & layouts[each].keys()))
    if differing := sorted({key for key, _ in own.items() ^ layouts[part].items()}):
        raise UsageError(
            f"{path} is none of the models in {source}. It is nearest to {part}.pt, but differs in "
            f"{some_of(differing)}. Give the folder that the run started from as --pretrained."
        )
    if not all(value.isfinite().all() for value in weights.values()):
        raise UsageError(f"{path} holds weights that are not numbers. Export an earlier checkpoint.")
    return part, weights


def _is_stale(name: str, replaced: Collection[str]) -> bool:
    """Such as flow.encoder.fp16.zip, or a TensorRT plan. llm.rl.pt is a model of its own."""
    return any(
        name in _DERIVED.get(part, ()) or (name.startswith(f"{part}.") and not name.endswith(".pt"))
        for part in replaced
    )


def _write(folder: Path, source: Path, parts: dict[str, tuple[Path, Weights]]) -> list[str]:
    """Returns the names that were left out as stale. It makes no links, which could write through."""
    entries = [
        each for each in sorted(source.iterdir()) if not each.name.startswith(".") and each.name != MANIFEST
    ]
    stale = [each.name for each in entries if _is_stale(each.name, parts)]
    for entry in entries:
        if entry.name in stale or entry.name in (f"{part}.pt" for part in parts):
            continue
        if entry.is_dir():
            shutil.copytree(entry, folder / entry.name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(entry, folder / entry.name)
    write_atomically({folder / f"{part}.pt": weights for part, (_, weights) in parts.items()})
    manifest = {
        "format_version": FORMAT_VERSION,
        "replaced": {
            part: {"file": path.name, "step": read_any_info(path).get("step")}
            for part, (path, _) in parts.items()
        },
        "files": sorted(each.name for each in folder.iterdir()),
        "checksums": listing_of(folder),
    }
    write_atomically({folder / MANIFEST: json.dumps(manifest, indent=1) + "\n"})
    return stale
