"""LoRA runs through peft. The training state holds only what trains, and weights files are merged."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from lockstep.conf.loader import RecipeError, nearest
from lockstep.executor.distributed.fsdp import blocks_of
from lockstep.executor.model_parts import matching, unshipped, unstored
from lockstep.executor.protocols import HasUntrainedKeys, supports

from ..core.adapters import merged
from ..core.errors import UsageError
from ..core.networks import extend
from ..core.recipe import LoraSection
from .frozen import WithUnstoredKeys


class WithAdapters(WithUnstoredKeys):
    """Such a model has adapters on `lora_layers`, whose outputs are scaled by `lora_scale`."""

    lora_layers: list[str]
    lora_scale: float

    def plain_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return merged(self.lora_layers, self.lora_scale, weights)


class Adapter(nn.Module):
    """This mixin gives one of peft's layers Lockstep's forward."""

    base_layer: nn.Module
    lora_A: nn.ModuleDict
    lora_B: nn.ModuleDict
    lora_scale: float
    #: peft's own switch also changes which parameters train, which DDP and FSDP have settled.
    bypassed = False

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        """Sixteen bits round much of an adapter away when it is merged, so CV scores it as it is saved."""
        if self.bypassed:
            return self.base_layer(x, *args, **kwargs)
        autocasts = torch.is_autocast_enabled(x.device.type)
        narrow = autocasts or next(self.base_layer.parameters()).element_size() < 4
        if self.training or torch.is_grad_enabled() or not narrow:
            # The base goes last, so that activation checkpointing ends before it computes that again.
            down, up = self.lora_A["default"], self.lora_B["default"]
            change = up(down(x if autocasts else x.to(cast(Tensor, down.weight).dtype)))
            result = self.base_layer(x, *args, **kwargs)
            return result.add(change.to(result.dtype), alpha=self.lora_scale)
        with torch.autocast(x.device.type, enabled=False):
            plain = merged(["_"], self.lora_scale, dict(self.named_parameters("_")))
        weights = {key.removeprefix("_."): value for key, value in plain.items()}
        return torch.func.functional_call(self.base_layer, weights, (x, *args), kwargs)


def _without_own_config(model: nn.Module) -> AbstractContextManager[object]:
    """peft 0.17 takes any `model.config` for one of transformers, and fails on a model's own settings."""
    if hasattr(getattr(model, "config", None), "to_dict"):
        return nullcontext()
    return patch("peft.tuners.tuners_utils.BaseTuner.get_model_config", return_value={"model_type": "custom"})


def add_lora(
    model: nn.Module, config: LoraSection, also_trained: Collection[str] = (), layers: list[str] | None = None
) -> None:
    """Freeze the model and give adapters to `layers`, which are by default the `target_layers`.

    The parameters in `also_trained` go on training, and so do unshipped parts such as a discriminator.
    """
    try:
        from peft import LoraConfig, inject_adapter_in_model
    except ImportError as error:
        raise UsageError(f"train_conf.lora needs peft: pip install peft ({error})") from None
    layers = layers or target_layers(model, config.targets)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    also_trained = [*also_trained, *untrained_keys(model)]
    kept = [parameters[name] for name in {*unshipped(model, parameters), *also_trained} & parameters.keys()]
    kept = [parameter for parameter in kept if parameter.requires_grad]
    alpha = cast(int, config.alpha or 2 * config.rank)  # peft declares an int, and takes a float.
    targets = "|".join(map(re.escape, layers))
    # No layer here is quantised, and peft's test for that fails unless torchao is of its own age.
    with patch("peft.tuners.lora.torchao.is_torchao_available", bool), _without_own_config(model):
        inject_adapter_in_model(LoraConfig(r=config.rank, lora_alpha=alpha, target_modules=targets), model)
    for parameter in kept:
        parameter.requires_grad_(True)
    state = model.state_dict(keep_vars=True)
    frozen = [
        key for key, value in state.items() if isinstance(value, nn.Parameter) and not value.requires_grad
    ]
    adapted = extend(model, WithAdapters)
    adapted.lora_layers, adapted.lora_scale = layers, alpha / config.rank
    adapted.leave_unstored(frozen)
    for layer in map(model.get_submodule, layers):
        extend(layer, Adapter).lora_scale = adapted.lora_scale


def untrained_keys(model: nn.Module) -> Sequence[str]:
    return model.untrained_keys if supports(model, HasUntrainedKeys) else ()


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    layers = [module for module in model.modules() if isinstance(module, Adapter)]
    for layer in layers:
        layer.bypassed = True
    try:
        yield
    finally:
        for layer in layers:
            layer.bypassed = False


def adapted_layers(keys: Collection[str]) -> list[str]:
    """Return the layers that have an adapter among the `keys` of a state dict."""
    return [key.partition(".lora_A.")[0] for key in keys if ".lora_A." in key]


def target_layers(model: nn.Module, patterns: list[str], freeze: Collection[str] = ()) -> list[str]:
    """Return the names of the layers to adapt. Those in unshipped or unstored parts are never among them.

    Without `patterns` these are the linear layers of the repeated blocks, or else their convolutions, but no
    layer whose weight the model has frozen or the patterns in `freeze` will.
    """
    modules = dict(model.named_modules())
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    left_out = unshipped(model, modules) | unstored(model, modules)
    able = [
        name
        for name, module in modules.items()
        if name not in left_out and _can_merge(module) and all(uses[id(p)] == 1 for p in module.parameters())
    ]
    if not patterns:
        inner = {module for block in blocks_of(model) for module in block.modules()}
        able = [name for name in able if modules[name] in inner and _trains(name, modules[name], freeze)]
        if not able:
            raise RecipeError(
                "train_conf.lora: the model's blocks have no layer that LoRA can adapt, or all of those are "
                "frozen. Name some layers as train_conf.lora.targets, or train without LoRA."
            )
        return [name for name in able if isinstance(modules[name], nn.Linear)] or able
    for pattern in patterns:
        if not matching(able, [pattern, f"*.{pattern}"]):
            endings = sorted({name.rpartition(".")[2] for name in able if not name[-1].isdigit()})
            guess = nearest(pattern, endings)
            raise RecipeError(
                f"train_conf.lora.targets: '{pattern}' matches no untied linear layer or plain convolution "
                "outside the model's unshipped_keys and unstored_keys. "
                + (f"Did you mean {guess}?" if guess else f"Their names end in {', '.join(endings)}.")
            )
    return matching(able, [each for pattern in patterns for each in (pattern, f"*.{pattern}")])


def _trains(name: str, layer: nn.Module, freeze: Collection[str]) -> bool:
    """Return whether the layer's weight would be trained without LoRA."""
    weights = {key: value for key, value in layer.named_parameters(name) if key != f"{name}.bias"}
    return all(weight.requires_grad for weight in weights.values()) and not matching(weights, freeze)


def _can_merge(module: Any) -> bool:
    """Return whether the layer plus its adapter equals the layer with another weight."""
    if is_parametrized(module):
        changes = [each for chain in module.parametrizations.values() for each in chain]
        if [type(each).__name__ for each in changes] != ["_WeightNorm"] or changes[0].dim != 0:
            return False
    elif "weight" not in dict(module.named_parameters(recurse=False)):
        return False
    if type(module).forward is nn.Conv1d.forward:
        return (module.groups, module.dilation, module.padding_mode) == (1, (1,), "zeros")
    # MultiheadAttention reads the weight of such a layer, and never calls it.
    called = not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
    return type(module).forward is nn.Linear.forward and called
