"""One rank's batches of token sequences."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lockstep.frontend.corpus.clips import Clip, Clips, ShardBuffer
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.corpus.stamps import hash64
from lockstep.frontend.errors import BadClip
from lockstep.frontend.loading.collate import Collated, CollateJob
from lockstep.frontend.loading.planned import PlannedLoader, planner_for
from lockstep.models.lm.codec_lm import Line, batch_of

from .codes import Codes
from .layouts import Turn
from .prompts import Prompts

if TYPE_CHECKING:
    from .data import CodecData

Random = np.random.Generator


class CodeLoader(PlannedLoader):
    """All codes are computed first. After that a batch is a few look-ups, and needs no worker.

    What is drawn for a clip goes by the seed, the epoch and its id. CV and DPO take clips as they are.
    """

    def __init__(self, data: "CodecData", corpus: Corpus, *, train: bool, **options: Any) -> None:
        recipe: Any = data.recipe
        self._data, self._vocabulary = data, data.vocabulary
        self._pairs = train and recipe.train_conf.dpo is not None
        varies = train and not self._pairs
        self._prompts = Prompts(corpus, recipe.model.prompt_share if varies else 0)
        self._noise = recipe.model.code_noise if varies else 0
        self._codes = Codes(corpus, data.codec, recipe.codec.variants if varies else 1, recipe.codec.stretch)
        same_reader = corpus.vocabulary().reader == self._vocabulary.reader
        self._has_readings = same_reader and "reading" in corpus.table.column_names
        rows = data.paired_rows(corpus) if self._pairs else np.arange(len(corpus))
        self._codes.complete(rows[~corpus.has("speech_token")[rows]] if self._pairs else rows)
        options["num_workers"] = 0
        super().__init__(
            corpus,
            planner_for(corpus, rows, self._prompts.frames),
            self._collated,
            ["speech_token", "reject_speech_token"] * self._pairs,
            train=train,
            **options,
        )

    def _lengths(self) -> tuple[np.ndarray, np.ndarray]:
        return self._prompts.frames, self.corpus.column("text_length")

    def _uncached(self, groups: np.ndarray) -> np.ndarray:
        """Only pairs are read from the shards."""
        return groups if self._pairs else groups[:0]

    def _task(self, rows: np.ndarray, buffer: ShardBuffer) -> CollateJob:
        job = CollateJob(rows, Clips(self._clip_columns, rows), None, np.zeros(len(rows), bool))
        job.seed = (self.seed % 2**64, self._epoch)
        if self._pairs:
            buffer.fill(job.clips)
        return job

    def _collated(self, job: CollateJob) -> Collated:
        rows, result, context, kept = job.rows.tolist(), Collated(), self._data.context, []
        randoms = [np.random.default_rng([*job.seed, hash64(clip.utt)]) for clip in job.clips]
        prompts = list(map(self._prompts.draw, rows, randoms))
        own = [
            row for row, clip in zip(rows, job.clips, strict=True) if not (self._pairs and clip.speech_token)
        ]
        codes = self._codes.of([*own, *(row for row in prompts if row is not None)])
        for row, clip, prompt, random in zip(rows, job.clips, prompts, randoms, strict=True):
            try:
                lines = (
                    self._pair(row, clip, codes) if self._pairs else [self._line(row, prompt, codes, random)]
                )
                if (length := max(len(line.ids) for line in lines)) > context:
                    raise BadClip("too_long", f"it has {length} tokens, and the model takes {context}")
                kept.append((clip, random, lines))
            except BadClip as error:
                result.dropped.append((clip.utt, error.detail))
        if kept:
            result.batch = self._batch(*zip(*kept, strict=True))
        return result

    def _batch(self, clips: Any, randoms: Any, lines: Any) -> dict[str, Any]:
        batch: dict[str, Any] = batch_of([each[0] for each in lines])
        if self._pairs:
            batch |= {f"reject_{key}": value for key, value in batch_of([each[1] for each in lines]).items()}
        if self._noise:
            tokens, targets, counts = self._data.layout.tokens, batch["targets"], batch["counts"].tolist()
            draws = [random.random((2, count)) for random, count in zip(randoms, counts, strict=True)]
            chance, value = torch.from_numpy(np.concatenate(draws, 1))
            others = targets - (targets - tokens.first) % tokens.size + (value * tokens.size).long()
            replaced = (chance < self._noise) & (targets != tokens.end)
            batch["input_ids"].view(-1)[batch["places"][replaced]] = others[replaced]
        labels = {"utts": [clip.utt for clip in clips], "speakers": [clip.speaker for clip in clips]}
        return batch | labels | {"audio_seconds": sum(clip.seconds for clip in clips)}

    def _line(self, row: int, prompt: int | None, codes: Any, random: Random) -> Line:
        layout, turn = self._data.layout, self._turn(row, _one_of(codes[row], random))
        alone = layout.line([turn])
        if prompt is None:
            return alone
        try:
            # A request's prompt has no name. Where the first turn has one, it teaches that name too.
            first = self._turn(prompt, _one_of(codes[prompt], random))
            first = first if random.random() < 0.5 else first._replace(speaker="")
            joined = layout.line([first, turn._replace(speaker="")])
        except BadClip:  # It is reported when its own turn comes.
            return alone
        return joined if len(joined.ids) <= self._data.context else alone

    def _pair(self, row: int, clip: Clip, codes: Any) -> list[Line]:
        if clip.fault:
            raise BadClip("unreadable_audio", clip.fault)
        chosen = self._stored(clip, "speech_token") if clip.speech_token else _one_of(codes[row], None)
        both = chosen, self._stored(clip, "reject_speech_token")
        return [self._data.layout.line([self._turn(row, each)]) for each in both]

    def _stored(self, clip: Clip, column: str) -> Tensor:
        codes, codec = np.array(getattr(clip, column) or [-1], np.float64), self._data.codec
        if codes.ndim != 1 or len(codes) % codec.slots or not ((codes >= 0) & (codes < codec.size)).all():
            raise BadClip("malformed_row", f"{clip.name}: {column} is not frames of {codec.slots} codes")
        return torch.from_numpy(codes).long().view(-1, codec.slots)

    def _turn(self, row: int, codes: Tensor) -> Turn:
        table = self.corpus.table
        speaker, text, language = (table[name][row].as_py() or "" for name in ("speaker", "text", "language"))
        reading = table["reading"][row].as_py() if self._has_readings else None
        return Turn(speaker, reading or self._vocabulary.read(text, language), codes)


def _one_of(variants: list[Tensor] | BadClip, random: Random | None) -> Tensor:
    if isinstance(variants, BadClip):
        raise variants
    return variants[0 if random is None else random.integers(len(variants))]
