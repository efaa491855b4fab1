"""`lockstep export --pretrained`: a copy of a CosyVoice model's folder, with trained parts in place."""

import json
import logging
import shutil
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from lockstep.executor.checkpoint.weights_files import some_of
from lockstep.executor.files import write_atomically
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.outputs import (
    WORK,
    Listing,
    check_folder,
    entries_of,
    files_in,
    has_work,
    listing_of,
    replace_files,
    scratch_for,
)

from .checkpoints import Checkpoint
from .folder import NETWORKS, Folder
from .verification import finish
from .voices import Speaker, instruction_of

log = logging.getLogger("lockstep.tools")

FORMAT_VERSION = 1
MANIFEST = "lockstep_export.json"
#: Besides the files that are named after it: what else is made of a part's weights.
_DERIVED = {"llm": ("vllm",), "hift": ("hifigan.pt",)}
#: Python writes it beside any code that a folder's YAML names.
_BYTECODE = "__pycache__"


def export(
    source: Folder,
    parts: Mapping[str, Checkpoint],
    speakers: Mapping[str, Speaker],
    out: Path,
    dropped: Collection[str],
) -> None:
    earlier = check_out(out, source, [each.path for each in parts.values()])
    networks = {NETWORKS[part]: each for part, each in parts.items()}
    with scratch_for(out) as staged:  # An export that fails leaves an earlier one as it was.
        stale = _write(staged, source.path, networks)
        finish(replace(source, path=staged), source, speakers, instruction_of(parts), dropped)
        _write_manifest(staged, networks)
        replace_files(staged, out, MANIFEST, earlier)
    for name, each in networks.items():
        log.info("%s is %s.", out / f"{name}.pt", each.path)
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


def check_out(out: Path, source: Folder, checkpoints: list[Path]) -> Listing | None:
    """Returns the files of an earlier export."""
    target, earlier = out.resolve(), _written_files(out, source.path)

    def is_work(path: Path) -> bool:
        return has_work(out) and path.is_relative_to(target / WORK)

    for path in (source.path, *(each for each in checkpoints if not is_work(each.resolve()))):
        if path.resolve().is_relative_to(target) or target.is_relative_to(path.resolve()):
            raise UsageError(
                f"--out {out} overlaps {path}, which is never changed. Give a folder of its own."
            )
    check_folder(out, earlier)
    # CosyVoice would load what it has made of the old weights, such as a TensorRT plan.
    present = {
        name for name in files_in(out) if _BYTECODE not in Path(name).parts and not is_work(target / name)
    }
    if added := sorted(present - {*(earlier or ()), MANIFEST}):
        raise UsageError(
            f"{out} has gained {some_of(added)} since its export. Move that away, or change --out."
        )
    return earlier


def _is_stale(name: str, replaced: Collection[str]) -> bool:
    """Such as flow.encoder.fp16.zip, or a TensorRT plan. llm.rl.pt is a model of its own."""
    return any(
        name in _DERIVED.get(part, ()) or (name.startswith(f"{part}.") and not name.endswith(".pt"))
        for part in replaced
    )


def _write(folder: Path, source: Path, parts: dict[str, Checkpoint]) -> list[str]:
    """Returns the names that were left out as stale. It makes no links, which could write through."""
    entries = [
        each
        for each in entries_of(source)
        if not each.name.startswith(".") and each.name not in (MANIFEST, _BYTECODE)
    ]
    stale = [each.name for each in entries if _is_stale(each.name, parts)]
    for entry in entries:
        if entry.name in stale or entry.name in (f"{part}.pt" for part in parts):
            continue
        if entry.is_dir():
            shutil.copytree(entry, folder / entry.name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(entry, folder / entry.name)
    write_atomically({folder / f"{part}.pt": each.weights for part, each in parts.items()})
    return stale


def _write_manifest(folder: Path, parts: dict[str, Checkpoint]) -> None:
    manifest = {
        "format_version": FORMAT_VERSION,
        "replaced": {
            part: {"file": each.path.name, "step": each.info.get("step")} for part, each in parts.items()
        },
        "files": sorted(each.name for each in folder.iterdir()),
        "checksums": listing_of(folder),
    }
    write_atomically({folder / MANIFEST: json.dumps(manifest, indent=1) + "\n"})
