"""These functions run a network on items of unequal lengths, in batches that need little padding."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def length_groups(lengths: Sequence[int], budget: float, most_padding: float = math.inf) -> list[list[int]]:
    """Return the items' numbers in groups of similar lengths, the longest first.

    Padded to its longest item, a group stays within `budget`. An item that exceeds it is alone.
    No item is shorter than its group's longest by more than `most_padding`.
    """
    groups: list[list[int]] = []
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        longest = lengths[groups[-1][0]] if groups else 0
        if not groups or (len(groups[-1]) + 1) * longest > budget or longest - lengths[number] > most_padding:
            groups.append([])
        groups[-1].append(number)
    return groups


def even_groups(lengths: Sequence[int], most: int) -> list[list[int]]:
    """Return the items' numbers, the longest first, in the fewest equal groups of at most `most`."""
    order = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    count = -(-len(order) // most)
    return [order[len(order) * n // count : len(order) * (n + 1) // count] for n in range(count)]


def equal_groups(keys: Sequence[Hashable]) -> list[list[int]]:
    """Return the numbers of the items that have the same key, such as a setting that a batch must share."""
    return [[number for number, key in enumerate(keys) if key == each] for each in dict.fromkeys(keys)]


def map_groups(
    run: Callable[[list[T]], Sequence[R]], items: Sequence[T], groups: Sequence[Sequence[int]]
) -> list[R]:
    """Call `run` on each group of `items`, and return its results in the order of `items`."""
    results: dict[int, R] = {}
    for group in groups:
        results.update(zip(group, run([items[number] for number in group]), strict=True))
    return [results[number] for number in range(len(items))]
