"""This module builds a family's model, with the same initial weights however it is built."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lockstep.conf.loader import RecipeError
from lockstep.executor.protocols import ResetsParameters, supports
from lockstep.executor.seeding import seed_all

if TYPE_CHECKING:
    from .family import Family

M = TypeVar("M", bound=nn.Module)

CPU = torch.device("cpu")


def build_model(family: "Family", seed: int | None = None) -> nn.Module:
    """Return the whole model on the CPU, ready to take stored weights.

    The seed is by default the recipe's.
    """
    seed = family.recipe.train_conf.seed if seed is None else seed
    model = construct(family, seed)
    initialise(model, model, seed)
    return model


def construct(family: "Family", seed: int) -> nn.Module:
    """Return the family's new model. Some of it may still be on the meta device."""
    seed_all(CPU, seed, "model")
    if not isinstance(model := family.build(), nn.Module):
        raise RecipeError(f"{family.settings.name} gives no torch.nn.Module. Check model.name.")
    return model


def initialise(model: nn.Module, part: nn.Module, seed: int) -> None:
    """Give memory and values to what is still on the meta device in `part`. Each module has its own seed."""
    members = set(part.modules())
    for name, module in model.named_modules():
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if module in members and any(tensor.is_meta for tensor in own):
            empty = module.to_empty(device=CPU, recurse=False)
            if not supports(empty, ResetsParameters):
                raise RecipeError(f"model.meta_init needs reset_parameters on {type(module).__name__}.")
            seed_all(CPU, seed, "model", name)
            empty.reset_parameters()


def on_meta(kind: Callable[..., M], family: "Family") -> M:
    """Build one of Lockstep's networks on the meta device, from the settings and the sizes that it takes."""
    sizes, stated = family.data.sizes(), family.recipe.dataset.vocab_size
    sizes |= {"vocab_size": stated} if stated else {}
    needed = [name for name in inspect.signature(kind).parameters if name != "config"]
    if missing := [name for name in needed if name not in sizes]:
        raise RecipeError(
            f"The model {family.settings.name} needs {', '.join(missing)}, which this dataset does not tell."
        )
    with torch.device("meta"), _SkipNormalInit():
        return kind(family.settings, **{name: sizes[name] for name in needed})


class _SkipNormalInit(TorchFunctionMode):
    """This mode skips `normal_` on meta tensors, where it sets nothing and imports dynamo, which is slow."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is nn.init.normal_ and isinstance(tensor := kwargs.get("tensor"), Tensor) and tensor.is_meta:
            return tensor
        return func(*args, **kwargs)


def extend(model: nn.Module, mixin: type[M]) -> M:
    """Make `model` an instance of `mixin` too, in place, as FSDP does with its own class.

    The mixin declares the members that the model gains, and reaches the earlier ones through `super()`.
    Unlike a wrapper, it changes neither the keys of the state dict nor the name of the class.
    """
    base = type(model)
    # A method that was set on the instance would hide the mixin's, so it moves into a class beneath that.
    declared = {name for each in mixin.__mro__ if each not in nn.Module.__mro__ for name in vars(each)}
    if own := {name: staticmethod(vars(model).pop(name)) for name in declared & vars(model).keys()}:
        base = type(base.__name__, (base,), {"__module__": base.__module__, **own})
    model.__class__ = _derived(mixin, base)  # type: ignore[arg-type]
    return cast(M, model)


@cache  # Layers of one kind must share a class, or torch.compile would make a graph for each.
def _derived(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {"__module__": base.__module__})
