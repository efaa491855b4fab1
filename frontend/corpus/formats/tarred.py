"""Manifests whose audio lies in tars beside them: Lhotse's Shar, and NeMo's tarred datasets."""

import os
import re

import pyarrow as pa
import pyarrow.compute as pc

from .rows import concatenate, strings, with_columns
from .source import Source
from .tars import read_tar

NEMO_MANIFEST = "tarred_audio_manifest.json"
_SHAR_CUTS = re.compile(r"cuts\.(\d+)\.jsonl(\.gz)?")


def has_manifests(source: Source) -> bool:
    """Whether the tars below a folder are described by manifests."""
    names = map(os.path.basename, source.tree.paths(".json", ".jsonl", ".gz"))
    return any(name == NEMO_MANIFEST or _SHAR_CUTS.fullmatch(name) for name in names)


def tars_of(manifest: Source) -> list[str]:
    if match := _SHAR_CUTS.fullmatch(manifest.name):
        paths = [os.path.join(manifest.folder, f"recording.{match[1]}.tar")]
    elif manifest.name == NEMO_MANIFEST:
        paths = [path for path in manifest.at(manifest.folder).entries if path.endswith(".tar")]
    else:
        return []
    return list(filter(manifest.watch.stamp, paths))


def placed_in(tars: list[str], table: pa.Table) -> pa.Table:
    """A manifest's rows, whose `path` is the name of a file in the tars, with that file's place."""
    samples = concatenate(map(read_tar, tars))
    keys = pc.replace_substring_regex(table["path"], r"\.[^/]*$", "")
    found = samples.take(pc.index_in(keys, samples["member"].cast(pa.large_string())))
    is_found = pc.and_(pc.is_valid(found["path"]), pc.is_null(found["reason"]))
    places = {
        name: pc.if_else(is_found, found[name], table[name].cast(found[name].type))
        for name in ("path", "member", "group", "row", "group_bytes")
    }
    stems = (os.path.splitext(name)[0] for name in table["path"].to_pylist())
    utts = [utt or stem for utt, stem in zip(table["utt"].to_pylist(), stems, strict=True)]
    return with_columns(table, utt=strings(utts), **places)
