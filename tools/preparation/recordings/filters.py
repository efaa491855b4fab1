"""This module decides what needs all clips at hand: their speakers, the quality filters, and the CV set."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from lockstep.frontend.cache import digest
from lockstep.frontend.recordings.tags import count_sounds
from lockstep.frontend.speaker.clustering import TELLING, Voice, find_speakers, least_cosine, unit

from .rows import Row, speaker_name

# These are dB: too noisy, below the speaker's usual, and never too noisy.
_NOISY, _NOISIER, _QUIET_ENOUGH = 10.0, 12.0, 25.0
_LESS_NATURAL, _SPREADS = 1.0, 4.0  # points of MOS and median deviations, below the speaker's usual
_NEARER = 0.1  # by which a part's cosine with another speaker has to be higher than with its own
_ONE_PERSON = 0.7  # the cosine between two speakers' means above which they count as one person
_CV_SHARE, _CV_FEW, _CV_MOST = 0.05, 8, 50


def apply_filters(rows: Sequence[Row]) -> None:
    """Give each row that has no `reason` a `speaker` and `held_out`, or else a reason."""
    for row in _kept(rows):
        if row["clipped"]:
            _reject(row, "clipped", "its peaks are cut off")
        elif row["snr"] < _NOISY:
            _reject(row, "noisy", f"its speech is only {row['snr']:.0f} dB above the noise")
    _name_speakers(_kept(rows))
    for own in _by_speaker(_kept(rows)):
        _reject_outliers(own)
    hold_out(_kept(rows))


def _by_speaker(rows: Sequence[Row]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["speaker"]].append(row)
    return list(groups.values())


def _kept(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if not row["reason"]]


def _reject(row: Row, reason: str, detail: str) -> None:
    row.update(reason=reason, detail=detail)


def _name_speakers(rows: list[Row]) -> None:
    """Name each row's speaker. Stated names are kept, and other voices are named after their source."""
    if not rows:
        return
    clip_voices = [Voice(*(each.numpy() for each in row["voice"])) for row in rows]
    embeddings = np.stack([each.mean for each in clip_voices])
    seconds = np.array([each.seconds.sum() for each in clip_voices])
    stated = np.array([row["speaker"] for row in rows])
    names = sorted(set(stated.tolist()) - {""})
    means = [seconds[stated == name] @ embeddings[stated == name] for name in names]
    owners = np.searchsorted(names, stated)
    if len(unnamed := np.flatnonzero(stated == "")):
        telling = unnamed[seconds[unnamed] >= min(TELLING, np.median(seconds[unnamed]))]
        found = unit(find_speakers(embeddings[telling], seconds[telling]))
        # A voice of one or two clips beside one of many is a stray: a shout, a laugh, or two people at once.
        sizes = np.bincount((embeddings[telling] @ found.T).argmax(1), minlength=len(found))
        found = found[sizes >= min(3, sizes.max() / 5)]
        nearest = (embeddings[unnamed] @ found.T).argmax(1)
        for voice in np.argsort(-np.bincount(nearest, seconds[unnamed], len(found)), kind="stable"):
            own = unnamed[nearest == voice]
            labels = Counter(rows[at]["label"] for at in own)
            label = speaker_name(max(labels, key=labels.__getitem__, default=""))
            if label in names and unit(means[names.index(label)]) @ found[voice] > _ONE_PERSON:
                owners[own] = names.index(label)
                continue
            owners[own] = len(names)
            candidates = [label, *(f"{label}_{n}" for n in range(2, len(names) + 2))]
            names.append(next(name for name in candidates if name not in names))
            means.append(found[voice])
    voices = unit(np.stack(means))
    for row, owner, own_voice in zip(rows, owners, clip_voices, strict=True):
        row["speaker"] = names[owner]
        cosines = own_voice.embeddings @ voices.T
        own = cosines[:, owner]
        # Two names may be one person.
        rivals = cosines[:, voices @ voices[owner] < _ONE_PERSON].max(1, initial=-1)
        is_other = (own < least_cosine(own_voice.seconds)) | (rivals > np.maximum(own + _NEARER, 0.4))
        if is_other.all():
            detail = f"it does not sound like {row['speaker']}, or like any voice with more clips"
            _reject(row, "other_speaker", detail)
        elif is_other.sum() > count_sounds(row["text"]):  # A laugh or a cough sounds like nobody.
            _reject(row, "two_speakers", f"a part of it does not sound like {row['speaker']}")


def _reject_outliers(rows: list[Row]) -> None:
    usual = float(np.median([row["snr"] for row in rows]))
    for row in rows:
        if row["snr"] < min(usual - _NOISIER, _QUIET_ENOUGH):
            detail = f"its speech is {row['snr']:.0f} dB above the noise, where {usual:.0f} is usual"
            _reject(row, "noisy", detail)
    if len(rows := [row for row in _kept(rows) if row["mos"] is not None]) >= 5:
        scores = np.array([row["mos"] for row in rows])
        usual = float(np.median(scores))
        lowest = usual - max(_LESS_NATURAL, _SPREADS * np.median(abs(scores - usual)))
        for row in (row for row in rows if row["mos"] < lowest):
            _reject(row, "unnatural", f"its naturalness is {row['mos']:.1f} of 5, where {usual:.1f} is usual")


def _split_hash(row: Row) -> str:
    return digest(row["text"].lower(), row["utt"] * (len(row["text"]) < 20))


def hold_out(rows: Sequence[Row]) -> None:
    """Choose the CV set by a hash of the text, so that it changes little when recordings are added."""
    for own in _by_speaker(rows):
        free = sorted((row for row in own if row["held_out"] is None), key=_split_hash)
        count = min(max(round(_CV_SHARE * len(free)), min(_CV_FEW, len(free) // 10)), _CV_MOST)
        for at, row in enumerate(free):
            row["held_out"] = at < count
    if len(rows) > 1 and not any(row["held_out"] for row in rows):
        min(rows, key=_split_hash)["held_out"] = True
