"""The text and instruct tokens of a corpus: made by the YAML's `tokenize` once for each text, and mapped."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lockstep.frontend.cache import cache_folder, digest, locked, replacing
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.progress import progress

from .descriptions import fingerprint
from .stages import Stage

FORMAT_VERSION = 2
_TOKENS = ("text_token", "instruct_token")
#: `given` is a row's instruction and text, with a NUL between them.
_SCHEMA = pa.schema({"given": pa.large_string(), **dict.fromkeys(_TOKENS, pa.large_list(pa.int32()))})
_CHUNK = 4096


class TextTokens:
    def __init__(self, corpus: Corpus, tokenize: Stage, instruct: str | None) -> None:
        """`instruct` is for the rows that have none."""
        name = digest(FORMAT_VERSION, list(corpus.sources), fingerprint(tokenize))
        folder = cache_folder(f"text-tokens/{name}", corpus.data.cache_dir, ", ".join(corpus.sources))
        path, given = folder / "tokens.arrow", _given(corpus.table, instruct)
        with locked(path, "tokenizing the texts"):
            if not (batch := _mapped(path))["given"].equals(given):
                new = pc.unique(given.filter(pc.invert(pc.is_in(given, batch["given"]))))
                known = pa.Table.from_batches([batch, *_tokenized(new, tokenize)], _SCHEMA).combine_chunks()
                _write(path, known.take(pc.index_in(given, known["given"])))
                batch = _mapped(path)
        self._columns = {
            key: (batch[key].offsets.to_numpy(), batch[key].values.to_numpy()) for key in _TOKENS
        }
        #: (N,) the number of each row's text tokens.
        self.lengths = np.diff(self._columns["text_token"][0])

    def of(self, row: int) -> dict[str, np.ndarray]:
        """`text_token`, and `instruct_token` if the row has any."""
        found = {
            key: values[starts[row] : starts[row + 1]] for key, (starts, values) in self._columns.items()
        }
        return {key: each.astype(np.int64) for key, each in found.items() if len(each) or key == "text_token"}


def _given(table: pa.Table, instruct: str | None) -> pa.Array:
    own, text = (table[key].cast(pa.large_string()).fill_null("") for key in ("instruct", "text"))
    instructs = pc.if_else(pc.equal(own, ""), instruct or "", own)
    return pc.binary_join_element_wise(instructs, text, pa.scalar("\0", pa.large_string())).combine_chunks()


def _tokenized(given: pa.Array, tokenize: Stage) -> Iterator[pa.RecordBatch]:
    with progress("Tokenizing texts", len(given)) as advance:
        for start in range(0, len(given), _CHUNK):
            rows: list[dict[str, Any]] = []
            for both in given[start : start + _CHUNK].to_pylist():
                instruct, _, text = both.partition("\0")
                rows.append({"given": both, "text": text} | ({"instruct": instruct} if instruct else {}))
            yield pa.RecordBatch.from_pylist(list(tokenize(iter(rows), mode="train")), _SCHEMA)
            advance(len(rows))


def _write(path: Path, table: pa.Table) -> None:
    with (
        replacing(path) as scratch,
        pa.OSFile(str(scratch), "wb") as file,
        pa.ipc.new_file(file, _SCHEMA) as out,
    ):
        out.write_table(table.combine_chunks())


def _mapped(path: Path) -> pa.RecordBatch:
    """No rows for a file that is absent or damaged."""
    with suppress(OSError, ValueError, pa.ArrowException):
        batch = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
        batch.validate(full=True)
        return batch
    return pa.RecordBatch.from_pylist([], _SCHEMA)
