"""This is the test that a batched stage must pass against the checkout's own code."""

from torch import Tensor

_TOLERANCE = 1e-3


def require_close(ours: Tensor, theirs: Tensor) -> None:
    """Raise unless the two differ by a small share of their norm."""
    if ours.shape != theirs.shape or not (ours - theirs).norm() <= _TOLERANCE * theirs.norm():
        raise ValueError("its results differ")
