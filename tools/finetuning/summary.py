"""What a fine-tune says at its end."""

from collections.abc import Mapping, Sequence

from lockstep.executor.checkpoint.weights_files import some_of
from lockstep.frontend.text.languages import name_of

from ..scoring.ranking import Row, outcome
from ..scoring.table import format_table
from .drift import Drift
from .old_languages import OldLanguages

RESYNTHESISED = "The column `resynthesised` is the recordings, sent through the vocoder or the codec."


def measures(rows: Sequence[Row], names: Sequence[str], clips: str) -> str:
    """Return a table of the metrics, from the source's and the fine-tune's rows of `lockstep score`."""
    after, before = (next((row for row in rows if row["baseline"] is kind), None) for kind in (False, True))
    assert after is not None
    table = [["", "metric", "before", "after", "resynthesised", ""]]
    for name in names:
        values = before and before["measures"].get(name), after["measures"][name], after["ceiling"][name]
        against = (after["against_baseline"] or {}).get(name)
        cells = ["" if value is None else f"{value:.3f}" for value in values]
        table.append(["", name, *cells, outcome(name, against) if against else ""])
    spoken = sum(any(name in each for name in names) for each in after["per_utterance"])
    return f"On {spoken} clips {clips}:\n{format_table(table)}"


def languages(codes: Sequence[str]) -> str:
    return some_of(list(map(name_of, codes)))


def old_languages(rows: Sequence[Row], names: Sequence[str], old: OldLanguages) -> str:
    """Return the table for the languages that only --mix_data has."""
    names = old.possible(names)
    if old.is_held_out:
        return measures(
            rows, names, f"of --mix_data in {languages(old.codes)} that this fine-tune has left out"
        )
    return measures(
        rows, names, f"of --mix_data, which has {languages(old.codes)}, and which were trained on"
    )


def choice(monitor: str, asked: str) -> list[str]:
    """Return a line if the weights were chosen by another metric than was `asked`."""
    if monitor == asked:
        return []
    return [
        f"The weights were chosen by their {monitor}, because the recogniser does not understand the real "
        "recordings. So the error rates mean little: listen, or give another --asr_model."
    ]


def untrained(stages: Sequence[str]) -> list[str]:
    """Return a line on each of the stages whose starting weights were the best."""
    return [
        f"No step of the training `{name}` has beaten the weights that it began with, so the export holds "
        "those, untrained. More recordings or another train_conf.optim_conf.lr may help."
        for name in stages
    ]


def voices(source: Sequence[str], trained: Sequence[str], drifts: Mapping[str, Drift]) -> list[str]:
    """Return a line on what has become of each of the source's named voices."""
    lines = [
        f"Dropped the voice {name}, which has drifted: {metrics}."
        if drifted
        else f"Kept the voice {name}: {metrics}."
        for name, (drifted, metrics) in drifts.items()
    ]
    if any(drifted for drifted, _ in drifts.values()):
        lines.append(
            "To preserve such voices, add their corpus as --mix_data. --keep_speakers ships them as they are."
        )
    if replaced := [name for name in source if name in trained]:
        lines.append(f"Learnt anew from your recordings: {some_of(replaced)}.")
    if rest := [name for name in source if name not in trained and name not in drifts]:
        lines.append(f"Kept without being measured, so listen to them: {some_of(rest)}.")
    return lines
