"""The model that a fine-tune starts from, and the options that open it and what becomes of it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from lockstep.frontend.corpus.config import DataConfig

from ..core.errors import UsageError
from ..core.family import Family
from ..core.networks import CPU
from ..core.opening import open_model, resolve_recipe
from ..core.options import ModelOptions
from ..core.plugins import code_names
from ..core.pretrained import find_pretrained
from ..core.runs import content_of, resolved
from ..core.trained import MODEL_SECTIONS
from .options import FinetuneOptions
from .stages import options_for, overrides_for, under


class SourceModel:
    def __init__(self, options: FinetuneOptions) -> None:
        """This refuses a model or a recipe that cannot be used, and writes nothing outside the cache."""
        pretrained = find_pretrained(options.model)
        assert pretrained is not None
        self.pretrained, self._given = pretrained, options.model
        self.stages = (pretrained.family or Family).stages
        #: The options of each stage, by its name.
        self.training = {stage.name: options_for(stage, self.stages, options) for stage in self.stages}
        last = resolve_recipe(self.training[self.stages[-1].name])
        #: The recipe of the last stage, which speaks as the export will, and the user's overrides of it.
        self.recipe = last.recipe
        self.overrides = overrides_for(self.stages[-1].name, self.stages, options.model.overrides)
        #: How recordings are read. Clips get the usual length even where the model takes longer ones.
        self.data = self.recipe.data
        if not last.sets("data", "max_seconds"):
            longest = min(self.data.max_seconds, DataConfig().max_seconds)
            self.data = self.data.model_copy(update={"max_seconds": longest})

    @cached_property
    def content(self) -> str:
        """A hash of the source's files."""
        path = self.pretrained.path
        return content_of(path if self.pretrained.family else resolved(path))

    @cached_property
    def own_recipe(self) -> str | None:
        """The user's recipe, if it names code without which the model cannot be built."""
        return self._given.config if code_names(self.recipe.model_dump(mode="json")) else None

    @property
    def before(self) -> ModelOptions:
        """The options by which the source speaks."""
        family = self.recipe.family
        if not family.stores_recipe:
            overrides = under(self.overrides, "synthesis", "speaker_encoder", "data.cache_dir")
            return ModelOptions(pretrained=self._given.pretrained, overrides=overrides)
        config = self._given.config if self.pretrained.family else self.own_recipe
        overrides = under(self.overrides, *MODEL_SECTIONS, *family.sections, "data.cache_dir")
        overrides = [each for each in overrides if not under([each], "model.new_tokens")]
        return ModelOptions(pretrained=self._given.pretrained, config=config, overrides=overrides)

    def after(self, weights: Sequence[Path]) -> ModelOptions:
        """Return the options by which the chosen weights of all stages speak."""
        options = replace(self.before, checkpoints=weights)
        if self.recipe.family.stores_recipe:
            return replace(options, pretrained=None, config=self.own_recipe)
        return options

    def open(self) -> Family:
        """Return the source's family, once it is sure that it can speak."""
        source = open_model(self.before, CPU)
        if not (source.family.speaks and source.family.reads_text):
            raise UsageError(
                f"{source.path} does not turn text into speech. To train it further, use `lockstep train "
                "--init_from`."
            )
        source.family.check_speaking()
        return source.family
