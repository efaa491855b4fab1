"""What a fine-tune says at its end."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from lockstep.executor.checkpoint.weights_files import some_of

from ..scoring.comparison import outcome
from ..scoring.ranking import format_table


def measures(scores: Path, names: Sequence[str]) -> str:
    """From the JSON file of `lockstep score`, with the source's row and the fine-tune's."""
    rows = json.loads(scores.read_bytes())
    after, before = (next((row for row in rows if row["baseline"] is kind), None) for kind in (False, True))
    assert after is not None
    table = [["", "measure", "before", "after", "recordings", ""]]
    for name in names:
        values = (before or {}).get("measures", {}).get(name), after["measures"][name], after["ceiling"][name]
        against = (after["against_baseline"] or {}).get(name)
        cells = ["" if value is None else f"{value:.3f}" for value in values]
        table.append(["", name, *cells, outcome(name, against) if against else ""])
    spoken = sum(any(name in each for name in names) for each in after["per_utterance"])
    return f"On {spoken} clips that were not trained on:\n{format_table(table)}"


def voices(source: Sequence[str], trained: Sequence[str], verdicts: Mapping[str, Sequence]) -> list[str]:
    """A line on what has become of each of the source's named voices."""
    lines = [
        f"Dropped the voice {name}, which has drifted: {figures}."
        if drifted
        else f"Kept the voice {name}: {figures}."
        for name, (drifted, figures) in verdicts.items()
    ]
    if any(drifted for drifted, _ in verdicts.values()):
        lines.append(
            "To preserve such voices, add their corpus as --mix_data. --keep_speakers ships them as they are."
        )
    if replaced := [name for name in source if name in trained]:
        lines.append(f"Learnt anew from your recordings: {some_of(replaced)}.")
    if rest := [name for name in source if name not in trained and name not in verdicts]:
        lines.append(f"Kept without being measured, so listen to them: {some_of(rest)}.")
    return lines
