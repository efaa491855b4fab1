"""The speech that was measured is kept within a bound, so that it can be played without speaking it again."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from lockstep.executor.distributed.ranks import Ranks

from .metric_models import Clip

#: For all ranks together. It holds about 90 minutes at 24 kHz.
MOST_BYTES = 512 * 2**20


class KeptClips:
    """KeptClips holds the clips that this rank has measured, as many of the first ones as fit."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._clips = ranks, dict[str, Clip]()
        #: The share of this rank's bound that the clips take.
        self.share = 0.0

    def keep(self, utts: Iterable[str], clips: Iterable[Clip]) -> None:
        for utt, clip in zip(utts, clips, strict=True):
            share = self.share + clip.samples.nbytes * self._ranks.world_size / MOST_BYTES
            if share <= 1:
                self._clips[utt], self.share = replace(clip, prompt=None), share

    def gathered(self, utts: Collection[str]) -> dict[str, Clip]:
        """Return, on every rank, the clips of those `utts` that any rank has kept. All must call this."""
        own = {utt: self._clips[utt] for utt in utts if utt in self._clips}
        found = {utt: clip for theirs in self._ranks.all_gather(own) for utt, clip in theirs.items()}
        return {utt: found[utt] for utt in utts if utt in found}
