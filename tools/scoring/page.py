"""This module writes one HTML page that needs no other file, with the table, the curves and audio."""

import base64
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from lockstep.executor.files import write_atomically

from ..core.metrics import base_metric
from .media import Media
from .ranking import Row
from .scores import Score, lower_is_better
from .table import conclusions, names_of, settings_table, short_names, table_of

CURVE_POINTS = 2000

#: By checkpoint and utterance.
Audio = dict[str, dict[str, Media]]


def write_page(path: Path, scores: Sequence[Score], rows: list[Row], audio: Audio) -> None:
    import jinja2

    order, names = sorted(rows, key=lambda row: row["rank"]), names_of(rows)
    best = order[0]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).render(
        best=best,
        baseline=next((row for row in order[1:] if row["baseline"]), None),
        counted=sum(best["rank_by"] in each for each in best["per_utterance"]) or len(best["per_utterance"]),
        table=table_of(rows),
        settings=settings_table(rows),
        curves=_curves(scores),
        order=order,
        conclusions=conclusions(rows, names),
        audio=audio,
        examples={row["checkpoint"]: {each["utt"]: each for each in row["per_utterance"]} for row in rows},
        names=names,
        metrics_of=_metrics_of,
    )
    write_atomically({path: page + "\n"})


def _metrics_of(rows: Iterable[Mapping[str, object]]) -> list[str]:
    """Return the keys that hold numbers."""
    return list(dict.fromkeys(key for row in rows for key in row if not isinstance(row[key], str)))


def _curves(scores: Sequence[Score]) -> dict[str, str]:
    """Return the plot of each metric as SVG in base64, by its title."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    if not (scores := [score for score in scores if not score.is_folder]):
        return {}
    baselines = [score for score in scores if score.baseline]
    scores = [score for score in scores if not score.baseline] or scores
    if len(scores) == 1 and not (scores[0].loss_dict and scores[0].step is not None):
        return {}  # One point is no curve, unless the loss of training leads up to it.
    runs = short_names([str(Path(score.checkpoint).parent / "_") for score in scores])
    images = {}
    for metric in ("loss", *(f"{corpus}/loss" for corpus in scores[0].parts), *scores[0].measures):
        if any(metric not in score.values for score in (*scores, *baselines)):
            continue
        figure = Figure(figsize=(4.5, 3.1), layout="constrained")
        axes = figure.subplots()
        lines: dict[str, list[tuple[int, float]]] = {}
        for score in scores:
            label = runs[str(Path(score.checkpoint).parent / "_")][:-2] or "checkpoints"
            lines.setdefault(label + ", EMA" * score.ema, []).append((score.step or 0, score.value(metric)))
        for label, points in lines.items():
            axes.plot(
                *zip(*sorted(points), strict=True), marker="o", markersize=4, label=label.replace("$", "")
            )
        if metric == "loss" and len(runs) == 1 and (points := _training_loss(Path(next(iter(runs))).parent)):
            axes.plot(*zip(*points, strict=True), color="0.7", linewidth=1, zorder=1, label="training")
        for baseline in baselines:
            if base_metric(metric) != "loss" or baseline.loss_scale == scores[0].loss_scale:
                axes.axhline(baseline.value(metric), color="firebrick", linewidth=1, label="pretrained")
        if metric in scores[0].ceiling:
            axes.axhline(scores[0].ceiling[metric], color="0.3", linestyle="--", linewidth=1, label="ceiling")
        title = f"{metric} ({'higher' if lower_is_better(metric, 1) < 0 else 'lower'} is better)"
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        images[title] = base64.b64encode(svg.getvalue()).decode()
    return images


def _training_loss(run: Path) -> list[tuple[int, float]]:
    points: list[tuple[int, float]] = []
    try:
        with open(run / "metrics.jsonl", "rb") as file:
            for row in map(json.loads, file):
                if row.get("TRAIN/loss") is not None:
                    while points and points[-1][0] >= row["step"]:  # They are an earlier run's.
                        points.pop()
                    points.append((row["step"], row["TRAIN/loss"]))
    except (OSError, ValueError):  # A live run may be in the middle of its last line.
        pass
    return points[:: len(points) // CURVE_POINTS + 1]
