"""One rank's batches for a CosyVoice model: planned by Lockstep, and made by the YAML's stages."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from lockstep.frontend.corpus.clips import ShardBuffer
from lockstep.frontend.corpus.formats.shards import ALL_COLUMNS
from lockstep.frontend.loading.plan import Plan
from lockstep.frontend.loading.planned import Batch, PlannedLoader, planner_for

from .collate import Collator, Job, Made
from .rows import Rows

log = logging.getLogger("lockstep.tools")


class CosyVoiceLoader(PlannedLoader):
    def __init__(self, rows: Rows, *, train: bool, feature_cache_gb: float = 0.0, **options: Any) -> None:
        corpus, collator = rows.corpus, Collator(rows.needs, rows.corpus, train, feature_cache_gb)
        self._rows, self._texts = rows, None if collator.raw else rows.text
        columns = [*["audio_data"] * collator.needs_audio, *collator.columns, *[ALL_COLUMNS] * collator.raw]
        if sys.platform != "linux":  # Workers are threads there, and would share the random generators.
            options["num_workers"] = 0
        planner = planner_for(corpus, np.flatnonzero(rows.kept), rows.frames)
        super().__init__(corpus, planner, collator, columns, collator.cache, train=train, **options)
        self._stored = {name: corpus.has(name) for name in ("speech_token", "utt_embedding", "spk_embedding")}
        #: The rows that the running epoch has lost on this rank, by fault or by stage.
        self.dropped: Counter[str] = Counter()

    def _lengths(self) -> tuple[np.ndarray, np.ndarray]:
        rows = self._rows
        return rows.frames, np.zeros_like(rows.frames) if rows.text is None else rows.text.lengths

    def _batches(self, plan: Plan, numbers: np.ndarray) -> Iterator[Batch | None]:
        self.dropped.clear()
        yield from super()._batches(plan, numbers)
        if self.dropped:
            counts = ", ".join(f"{count:,} by {reason}" for reason, count in self.dropped.most_common())
            work = f"epoch {self._epoch}" if self.train else "the CV"
            log.warning("In %s, rank %d dropped rows: %s.", work, self.rank, counts)

    def _task(self, rows: np.ndarray, buffer: ShardBuffer) -> Job:
        data, texts, job = self._rows, self._texts, self._job(rows, buffer)
        known = {row: texts.of(row) if texts else {} for row in rows.tolist()}
        for key, compute in (
            ("speech_token", data.speech_tokens and data.speech_tokens.tokens),
            ("utt_embedding", data.embeddings and data.embeddings.records),
        ):
            if compute and len(lacking := rows[~self._stored[key][rows]]):
                for row, values in zip(lacking.tolist(), compute(lacking), strict=True):
                    known[row][key] = values
        for row, clip in zip(known, job.clips, strict=True):
            if clip.speaker in data.speaker_means and not self._stored["spk_embedding"][row]:
                known[row]["spk_embedding"] = data.speaker_means[clip.speaker]
        return Job(**vars(job), known=list(known.values()), samples=data.samples[rows].tolist())

    def _finish(self, result: Made) -> Batch | None:
        self.dropped.update(result.reasons)
        return result.batch or None
