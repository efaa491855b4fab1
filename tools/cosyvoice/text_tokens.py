"""The text and instruct tokens of a corpus: made once by the YAML's `tokenize`, and memory-mapped."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lockstep.frontend import Corpus
from lockstep.frontend.cache import cache_folder, digest, locked, replacing
from lockstep.frontend.progress import progress

from .stages import Stage, fingerprint

FORMAT_VERSION = 1
_SCHEMA = pa.schema(dict.fromkeys(("text_token", "instruct_token"), pa.large_list(pa.int32())))
_CHUNK = 4096


class TextTokens:
    def __init__(self, corpus: Corpus, tokenize: Stage, instruct: str | None) -> None:
        """`instruct` is for the rows that have none."""
        name = digest(FORMAT_VERSION, corpus.extended_identity, fingerprint(tokenize), instruct)
        folder = cache_folder(f"text-tokens/{name}", corpus.data.cache_dir, ", ".join(corpus.sources))
        path = folder / "tokens.arrow"
        with locked(path, "tokenizing the texts"):
            if (batch := _mapped(path, len(corpus))) is None:
                _write(path, pa.Table.from_batches(_tokenized(corpus, tokenize, instruct), _SCHEMA))
                batch = _mapped(path, len(corpus))
        assert batch is not None
        self._columns = {
            key: (batch[key].offsets.to_numpy(), batch[key].values.to_numpy()) for key in _SCHEMA.names
        }
        #: (N,) the number of each row's text tokens.
        self.lengths = np.diff(self._columns["text_token"][0])

    def of(self, row: int) -> dict[str, np.ndarray]:
        """`text_token`, and `instruct_token` if the row has any."""
        found = {
            key: values[starts[row] : starts[row + 1]] for key, (starts, values) in self._columns.items()
        }
        return {key: each.astype(np.int64) for key, each in found.items() if len(each) or key == "text_token"}


def _tokenized(corpus: Corpus, tokenize: Stage, instruct: str | None) -> Iterator[pa.RecordBatch]:
    with progress("Tokenizing texts", len(corpus)) as advance:
        for batch in corpus.table.select(["text", "instruct"]).to_batches(_CHUNK):
            rows: list[dict[str, Any]] = [
                {"text": row["text"]} | ({"instruct": own} if (own := row["instruct"] or instruct) else {})
                for row in batch.to_pylist()
            ]
            yield pa.RecordBatch.from_pylist(list(tokenize(iter(rows), mode="train")), _SCHEMA)
            advance(len(rows))


def _write(path: Path, table: pa.Table) -> None:
    with (
        replacing(path) as scratch,
        pa.OSFile(str(scratch), "wb") as file,
        pa.ipc.new_file(file, _SCHEMA) as out,
    ):
        out.write_table(table.combine_chunks())


def _mapped(path: Path, rows: int) -> pa.RecordBatch | None:
    """None for a file that is absent or damaged."""
    with suppress(OSError, ValueError, pa.ArrowException):
        batch = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
        batch.validate(full=True)
        return batch if len(batch) == rows else None
    return None
