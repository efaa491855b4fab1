"""Everything that turns what an earlier release stored into today's form.

Each function takes plain values and gives plain values, and leaves those of today's form as they are.
"""

from typing import Any


def run_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    """What stands beside a weights file, in a state or in an export.

    Up to 0.2, a recipe left `text.normalize` and `text.edges` open. The vocabulary says what they came to.
    """
    recipe, vocabulary = stored.get("recipe"), stored.get("vocabulary")
    if not isinstance(recipe, dict) or not isinstance(text := recipe.get("text"), dict) or "kind" not in text:
        return stored
    reader = vocabulary.get("reader", {}) if isinstance(vocabulary, dict) else {}
    left_open = {"normalize": None, "edges": "auto"}
    settled = {key: reader.get(key, False) for key, value in left_open.items() if text.get(key) == value}
    return {**stored, "recipe": _without_dropped_keys({**recipe, "text": text | settled})}


def recipe(values: dict[str, Any], source: dict[str, Any]) -> dict[str, Any]:
    """A user's recipe, over that of the `source` of its weights, if it has one.

    `text.edges: auto` meant the source's value, and else on wherever the kind of text allows.
    """
    values = _without_dropped_keys(values)
    if not isinstance(text := values.get("text"), dict) or text.get("edges") != "auto":
        return values
    allowed = text.get("kind", "characters") in ("characters", "phonemes")
    return {**values, "text": text | {"edges": source["text"].get("edges") if "text" in source else allowed}}


def _without_dropped_keys(values: dict[str, Any]) -> dict[str, Any]:
    """`train_conf.cudnn_attention` allowed a kernel that gives NaN with some masks."""
    if not isinstance(conf := values.get("train_conf"), dict):
        return values
    return {**values, "train_conf": {key: value for key, value in conf.items() if key != "cudnn_attention"}}


def run_description(run: dict[str, Any]) -> dict[str, Any]:
    """The part `run` of a training state. Up to 0.2, the step's size followed from the world size."""
    sizes = {key: run["settings"][key] for key in ("accum_grad", "batches_per_step")}
    fixed = None if sizes["accum_grad"] else sizes["batches_per_step"]
    batches = fixed or (sizes["accum_grad"] or 1) * run["world_size"]
    return {"step_size": {**sizes, "batches": batches}, **run, "metadata": run_metadata(run["metadata"])}
