"""Where a command gets its recipe and its family: from --config, the overrides and the checkpoints."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lockstep.conf.loader import RecipeError, parse_overrides
from lockstep.conf.validation import InvalidRecipe
from lockstep.executor import ExecutorConfig
from lockstep.executor.checkpoint.start import find_start
from lockstep.executor.checkpoint.state_files import list_states
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.executor.optim.build import OptimConf

from . import grpo
from .errors import UsageError
from .flags import overrides_of
from .plugins import names_code
from .recipe import layered
from .runs import resolved, stored_run
from .stored_recipe import Asked
from .table import source_class
from .trained import Trained, describe, inherited, weights_file
from .voices import check_names


def source_of(flags: Any, overrides: Sequence[str] | None = None) -> "Source":
    """`overrides` are by default those on the command line, with its synthesis settings."""
    return source_class(flags)(flags, overrides_of(flags) if overrides is None else overrides)


class Source:
    #: Whether a run's YAMLs must be named as CosyVoice's average_model.py expects.
    yaml_for_epochs_only = False
    #: Whether it gives --use_amp a meaning of its own.
    takes_amp = False

    def __init__(self, flags: Any, overrides: Sequence[str]) -> None:
        self.flags, self.overrides = flags, list(overrides)
        self.config: str | None = getattr(flags, "config", None)

    def ask(self, start: dict[str, Any]) -> Asked:
        """The recipe for a run with the `model_dir`, `checkpoint` and `init_from` in `start`.

        With `init_from`, sections that the recipe leaves out come from that checkpoint.
        """
        source, folder, other = (start.get(key) for key in ("init_from", "model_dir", "checkpoint"))
        resumes = folder is not None and bool(list_states(folder))
        if source is not None and (source.exists() or not resumes):
            path = weights_file(source)
            return self._over(path, describe(path) if "recipe" in read_info(path) else {})
        try:
            return self._over(Path(), {})
        except InvalidRecipe as error:
            if ("model",) not in error.missing:
                raise
            if not resumes and other is None:
                raise RecipeError(
                    f"{error}\nTo take it from a checkpoint, give that as --init_from."
                ) from None
        # A fine-tune goes on without its source.
        point = find_start(ExecutorConfig(model_dir=folder if resumes else None, checkpoint=other))
        return self._over(point.path, stored_run(point)[0])

    def describe(self, path: Path) -> dict[str, Any]:
        """The YAML of a weights file, or the reason that it cannot be used."""
        return describe(path)

    def baselines(self) -> list[Path]:
        """The files of the pretrained model, which `score` adds as the rows to beat."""
        return []

    def open(self, paths: Sequence[Path], device: torch.device) -> Trained:
        """What the files, runs or exports of --checkpoint come to, together."""
        pretrained = getattr(self.flags, "pretrained", None)
        if len(paths := [*paths, *([Path(pretrained).expanduser()] if pretrained else [])]) != 1:
            raise UsageError(
                "Give one checkpoint, and any vocoder as --vocoder. Parts of CosyVoice need --pretrained."
            )
        return self.open_file(paths[0], None, device, [])

    def open_file(
        self, path: Path, info: dict[str, Any] | None, device: torch.device, terms: list[str]
    ) -> Trained:
        """One checkpoint with the YAML `info`. `terms` are overrides beneath the user's own."""
        shard = getattr(self.flags, "stored_embeddings", None)
        return Trained.open(path, device, self.config, [*terms, *self.overrides], info, shard)

    def export(self) -> None:
        path = resolved(self.flags.checkpoint[0])
        if path.is_file() and names_code(describe(path)["recipe"]["model"]["name"]):
            raise UsageError("An exported folder holds no code, so a model of your own cannot be exported.")
        trained = self.open([path, *self.flags.checkpoint[1:]], torch.device("cpu"))
        model = trained.model()
        if not all(value.isfinite().all() for value in model.state_dict().values()):
            raise UsageError(f"{path} holds weights that are not numbers. Export an earlier checkpoint.")
        check_names(self.flags.drop_speakers, trained.family.speakers)
        trained.family.drop_speakers(self.flags.drop_speakers)
        trained.family.export(model, trained.info.get("step"), self.flags)

    def _over(self, path: Path, info: dict[str, Any]) -> Asked:
        assert self.config is not None
        settings = layered(self.config, self.overrides, inherited(info, path) if "recipe" in info else None)
        if grpo.is_on(settings):
            settings = settings.overlaid(grpo.defaults(settings.own, parse_overrides(self.overrides)))
        asked = Asked.of(settings, self.overrides)
        share, theirs = asked.recipe.train_conf.source_lr_share, info.get("recipe", {}).get("train_conf", {})
        key = ("train_conf", "optim_conf", "lr")
        own = grpo.own_keys(settings.own) if asked.recipe.train_conf.grpo else settings.own
        if not share or key in {*own, *asked.overridden} or names_code(theirs.get("optim", ":")):
            return asked
        # The source's own share is taken out, or each fine-tune would learn less than the last.
        rate = theirs["optim_conf"].get("lr", OptimConf().lr) * share / (theirs.get("source_lr_share") or 1)
        return Asked.of(
            settings.overlaid(parse_overrides([f"train_conf.optim_conf.lr={rate:.2g}"])), self.overrides
        )
