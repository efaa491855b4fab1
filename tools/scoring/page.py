"""One HTML page that needs no other file: the table, the curves, and audio side by side."""

import base64
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from lockstep.executor.files import write_atomically

from .ranking import HIGHER_IS_BETTER, Row, Score, short_names, table_of

HEARD = 3  # The best checkpoints that get a column of audio. The earliest gets one too.
CURVE_POINTS = 2000

_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 88rem;
       margin: 2rem auto; padding: 0 1.5rem; }
h2 { margin: 2.2rem 0 .3rem; font-size: 1.2rem; }
p, small { color: #556070; }
p { margin: .3rem 0 .8rem; }
small { display: block; max-width: 16rem; overflow-wrap: anywhere; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .35rem .7rem; border-bottom: 1px solid #dde2e8; }
th { background: #f3f5f8; }
.ranking tbody tr:first-child { background: #e8f5ec; font-weight: 600; }
audio { display: block; width: 15rem; height: 2.2rem; }
img.mel { display: block; width: 15rem; max-width: none; margin-top: .3rem; }
img { max-width: 100%; }
"""


def write_page(path: Path, scores: Sequence[Score], rows: list[Row]) -> None:
    """`rows` belong to `scores`, in the same order."""
    order = sorted(zip(rows, scores, strict=True), key=lambda pair: pair[0]["rank"])
    best, names = order[0][0], short_names([score.checkpoint for score in scores])
    head, *cells = table_of(rows)
    counted = sum(best["rank_by"] in example for example in best["per_utterance"])
    body = [
        "<h1>Checkpoint scores</h1>",
        f"<p>The best by {escape(best['rank_by'])} is <b>{escape(best['checkpoint'])}</b>, "
        f"on {counted or len(best['per_utterance']):,} examples.</p>",
        _table(head, [map(escape, row) for row in cells], "ranking"),
        "<h2>Curves</h2>",
        *_curves(scores),
        *_listening([score for _, score in order], names),
    ]
    if speakers := best["per_speaker"]:
        body += ["<h2>Speakers</h2><p>With the best checkpoint.</p>"]
        body += [_records([{"speaker": name, **values} for name, values in speakers.items()])]
    body += [
        "<h2>Worst examples</h2><p>With the best checkpoint. Check their transcripts.</p>",
        _worst(order[0][1], best["worst"]),
    ]
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>Checkpoint scores</title><style>{_STYLE}</style></head>\n<body>\n"
    )
    write_atomically({path: page + "\n".join(body) + "\n</body></html>\n"})


def _table(head: Iterable[str], rows: Iterable[Iterable[str]], kind: str = "plain") -> str:
    """The cells of `rows` are HTML already."""
    top = "".join(f"<th>{escape(cell)}</th>" for cell in head)
    lines = "\n".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    parts = f"<thead><tr>{top}</tr></thead><tbody>{lines}</tbody>"
    return f'<div class="wide"><table class="{kind}">{parts}</table></div>'


def _records(records: list[Row], more: Mapping[str, Sequence[str]] | None = None) -> str:
    """`more` has further columns, whose cells are HTML already."""
    keys = list(dict.fromkeys(key for row in records for key, value in row.items() if value != ""))
    values = ([row.get(key, "") for key in keys] for row in records)
    rows = ([f"{v:.4g}" if isinstance(v, float) else escape(str(v)) for v in row] for row in values)
    more = more or {}
    return _table([*keys, *more], ([*row, *rest] for row, *rest in zip(rows, *more.values(), strict=True)))


def _worst(best: Score, records: list[Row]) -> str:
    kinds = {"recording": "real", "synthesised": "synthesised"} if best.worst_audio else {}
    media = [best.worst_audio.get(record["utt"], {}) for record in records]
    return _records(records, {head: [_player(each, kind) for each in media] for head, kind in kinds.items()})


def _listening(order: list[Score], names: dict[str, str]) -> list[str]:
    best = order[0]
    if not best.audio:
        return []
    heard, earliest = order[:HEARD], min(order, key=lambda score: score.step or 0)
    heard += [] if any(score is earliest for score in heard) else [earliest]
    rows = []
    for utt, audio in best.audio.items():
        cells = [f"{escape(best.examples[utt]['text'])}<small>{escape(utt)}</small>"]
        cells += [_player(audio, kind) for kind in ("prompt", "real", "vocoded")]
        for score in heard:
            transcript = score.examples.get(utt, {}).get("heard")
            note = "" if transcript is None else f"<small>heard: {escape(transcript)}</small>"
            cells.append(_player(score.audio.get(utt, {}), "synthesised") + note)
        rows.append(cells)
    head = ["text", "prompt", "recording", "through the vocoder", *(names[s.checkpoint] for s in heard)]
    return [
        "<h2>Listen</h2><p>The prompt gives the voice. No model hears the recording.</p>",
        _table(head, rows),
    ]


def _player(media: Mapping[str, str], kind: str) -> str:
    flac, mel = media.get(kind), media.get(f"{kind}_mel")
    audio = f'<audio controls src="data:audio/flac;base64,{escape(flac)}"></audio>' if flac else ""
    return audio + (
        f'<img class="mel" alt="its mel" src="data:image/jpeg;base64,{escape(mel)}">' if mel else ""
    )


def _curves(scores: Sequence[Score]) -> list[str]:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    runs = short_names([str(Path(score.checkpoint).parent / "_") for score in scores])
    images = []
    for measure in ("loss", *scores[0].measures):
        figure = Figure(figsize=(4.5, 3.1), layout="constrained")
        axes = figure.subplots()
        lines: dict[str, list[tuple[int, float]]] = {}
        for score in scores:
            label = runs[str(Path(score.checkpoint).parent / "_")][:-2] or "checkpoints"
            lines.setdefault(label + ", EMA" * score.ema, []).append((score.step or 0, score.value(measure)))
        for label, points in lines.items():
            axes.plot(
                *zip(*sorted(points), strict=True), marker="o", markersize=4, label=label.replace("$", "")
            )
        if measure == "loss" and len(runs) == 1 and (points := _training_loss(Path(next(iter(runs))).parent)):
            axes.plot(*zip(*points, strict=True), color="0.7", linewidth=1, zorder=1, label="training")
        if measure in scores[0].ceiling:
            axes.axhline(
                scores[0].ceiling[measure], color="0.3", linestyle="--", linewidth=1, label="ceiling"
            )
        title = f"{measure} ({'higher' if measure in HIGHER_IS_BETTER else 'lower'} is better)"
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        source = base64.b64encode(svg.getvalue()).decode()
        images.append(f'<img alt="{title} by step" src="data:image/svg+xml;base64,{source}">')
    return images


def _training_loss(run: Path) -> list[tuple[int, float]]:
    points = []
    try:
        with open(run / "metrics.jsonl", "rb") as file:
            for row in map(json.loads, file):
                if row.get("TRAIN/loss") is not None:
                    points.append((row["step"], row["TRAIN/loss"]))
    except (OSError, ValueError):  # A live run may be in the middle of its last line.
        pass
    return points[:: len(points) // CURVE_POINTS + 1]
