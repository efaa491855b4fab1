"""Training states on disk.

A state is a folder `state/SERIAL_step_S` of parts: one from rank 0, or one from each rank under FSDP.
A part is `part_R.pt` and, written after it, `part_R.json` with its checksum. The state is whole when every
part is. This needs no collective to commit, and unlike torch.distributed.checkpoint's index no pickle.
"""

import json
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import DamagedFile, ExecutorError
from ..files import checksum, sync_folder, write_atomically
from .weights_files import check_version

log = logging.getLogger("lockstep.executor")

FORMAT_VERSION = 1
NAME = re.compile(r"(\d+)_step_(\d+)")


def list_states(model_dir: Path) -> list[Path]:
    """Newest first, whole or not."""
    folders = [path for path in model_dir.glob("state/*") if NAME.fullmatch(path.name)]
    return sorted(folders, key=serial_of, reverse=True)


def serial_of(state: Path) -> int:
    return int(state.name.partition("_")[0])


def state_path(model_dir: Path, serial: int, step: int) -> Path:
    return model_dir / "state" / f"{serial:06d}_step_{step}"


def write_part(
    state: Path, part: int, parts: int, tensors: Mapping[str, Any], meta: Mapping[str, Any]
) -> None:
    path = state / f"part_{part}.pt"
    crc = write_atomically({path: {"tensors": tensors, "meta": meta}})[path]
    manifest = {"format_version": FORMAT_VERSION, "parts": parts, "bytes": path.stat().st_size, "crc32": crc}
    write_atomically({path.with_suffix(".json"): json.dumps(manifest)})
    sync_folder(state.parent)


def _manifests(state: Path) -> list[dict[str, int]] | None:
    """None if the save never finished."""
    manifests: list[dict[str, int]] = []
    while not manifests or len(manifests) < manifests[0]["parts"]:
        path = state / f"part_{len(manifests)}.json"
        try:
            manifest = json.loads(path.read_bytes())
            check_version(manifest["format_version"], FORMAT_VERSION, path)
            manifests.append({key: int(manifest[key]) for key in ("parts", "bytes", "crc32")})
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise DamagedFile(f"{path} cannot be read ({error})") from None
    return manifests


def verify(state: Path) -> bool:
    """True for a whole state and False for one whose save never finished. Raises DamagedFile otherwise."""
    manifests = _manifests(state)
    for part, manifest in enumerate(manifests or []):
        path = state / f"part_{part}.pt"
        try:
            if path.stat().st_size != manifest["bytes"] or checksum(path) != manifest["crc32"]:
                raise DamagedFile(f"{path} does not match its checksum")
        except OSError as error:
            raise DamagedFile(f"{path} cannot be read ({error.strerror})") from None
    return manifests is not None


def newest_whole(model_dir: Path) -> Path | None:
    damaged = False
    for state in list_states(model_dir):
        try:
            if verify(state):
                return state
            log.warning("Passing over %s: its save never finished.", state)
        except DamagedFile as error:
            log.warning("Passing over a damaged state: %s.", error)
            damaged = True
    if damaged:
        raise ExecutorError(
            f"Every state in {model_dir / 'state'} is damaged. To go on from a weights file, pass it as "
            "--checkpoint with a new model_dir."
        )
    return None


def discard_newer(model_dir: Path, than: Path | None) -> None:
    """Clear away what `newest_whole` passed over, lest it displace a good state. Damaged ones stay."""
    for state in list_states(model_dir):
        if than is None or serial_of(state) > serial_of(than):
            if _finished(state) is False:
                shutil.rmtree(state, ignore_errors=True)
            else:
                shutil.rmtree(state.with_name(f"damaged_{state.name}"), ignore_errors=True)
                state.rename(state.with_name(f"damaged_{state.name}"))


def prune(model_dir: Path, keep: int) -> None:
    for state in list_states(model_dir):
        if keep > 0:
            keep -= bool(_finished(state))
        else:
            (state / "part_0.json").unlink(missing_ok=True)
            shutil.rmtree(state, ignore_errors=True)


def _finished(state: Path) -> bool | None:
    try:
        return _manifests(state) is not None
    except DamagedFile:
        return None


class StoredState:
    """A verified state. Its tensors are mapped, not read, and a sharded one is joined only when asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        manifests = _manifests(path)
        if manifests is None:
            raise ExecutorError(f"This rank cannot see {path}. All nodes need model_dir on shared storage.")
        files = [path / f"part_{part}.pt" for part in range(len(manifests))]
        self._parts = [torch.load(file, map_location="cpu", weights_only=True, mmap=True) for file in files]
        self.meta: dict[str, Any] = self._parts[0]["meta"]

    def section(self, name: str) -> Mapping[str, Any]:
        """The entries whose keys begin with `name/`."""
        return _Section([part["tensors"] for part in self._parts], f"{name}/")


class _Section(Mapping[str, Any]):
    def __init__(self, parts: list[dict[str, Any]], prefix: str) -> None:
        self._parts, self._prefix = parts, prefix
        self._keys = [key.removeprefix(prefix) for key in parts[0] if key.startswith(prefix)]

    def __getitem__(self, key: str) -> Any:
        key = self._prefix + key
        slices = [part[key] for part in self._parts[1:] if key in part]
        return torch.cat([self._parts[0][key], *slices]) if slices else self._parts[0][key]

    def __contains__(self, key: object) -> bool:
        return f"{self._prefix}{key}" in self._parts[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
