"""This is a whole CosyVoice model with any trained parts in place. Its export copies the published folder."""

import logging
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from lockstep import migrations
from lockstep.executor.files import write_atomically
from lockstep.tools.core.export_target import CARD, CARD_BESIDE_README, contents_of
from lockstep.tools.core.exported import MANIFEST
from lockstep.tools.core.options import ModelOptions
from lockstep.tools.core.recipe import Recipe
from lockstep.tools.core.trained import Trained

from . import voices
from .checkpoints import Checkpoint, by_part
from .config import TEXT_MODEL_FOLDER, CosyVoiceConfig, Yaml
from .data import PartPreprocessing
from .engine import CPU, Engine, speaker_table
from .folder import NETWORKS, Folder
from .recipe import resolved_recipe, speaking_recipe
from .speaking import Speaking
from .tags import added_tokens, copy_tags
from .verification import finish

log = logging.getLogger("lockstep.tools")

#: Besides the files that are named after it: what else is made of a part's weights.
_DERIVED = {"llm": ("vllm",), "hift": ("hifigan.pt",)}
#: Python writes it beside any code that a folder's YAML names.
_BYTECODE = "__pycache__"
#: The name that the published model's README takes in an export, which has a card of its own.
_SOURCE_CARD = "SOURCE_README.md"


class _WithoutModel(Trained):
    def model(self) -> nn.Module:
        return nn.Module()


class WholeModel(Speaking):
    """The engine has the weights, so there is no model to pass to its methods."""

    def __init__(
        self, recipe: Recipe, device: torch.device, engine: Engine, parts: Mapping[str, Checkpoint]
    ) -> None:
        super().__init__(recipe, device, {})
        self.engine, self.trained_speakers = engine, voices.speakers_of(parts)
        self._source, self._parts = engine.folder, parts
        #: The trained parts by the names of their files in the folder, without `.pt`.
        self._networks = {NETWORKS[part]: each for part, each in parts.items()}
        self._dropped: Collection[str] = ()
        self._notes: list[str] = []

    @classmethod
    def of(cls, folder: Folder, options: ModelOptions, device: torch.device) -> Trained:
        parts = by_part(options.checkpoints, folder)
        engine = Engine(folder, Yaml.of(options, folder, folder.path), parts)
        recipe = speaking_recipe(cls, options.overrides, folder.version, voices.instruction_of(parts))
        return _WithoutModel(folder.path, {}, cls(recipe, device, engine, parts))

    def check_speaking(self) -> None:
        _ = self.engine.frontend

    def published_tokens(self) -> list[str]:
        return added_tokens(self.engine.values["get_tokenizer"]())

    def add_speakers(self, sources: Sequence[str]) -> None:
        config = CosyVoiceConfig.load(ModelOptions(), "flow", self._source)
        kind = type("Flow", (PartPreprocessing,), {"config": config})
        flow = kind(resolved_recipe(config, [], kind).recipe, CPU, {})
        corpus = flow.data.index(sources, True, None)
        if not len(corpus):
            corpus.check()
        rows = flow.select(corpus, train=False, dry=True)
        rows.check()
        flow.learn(rows)
        self._prompts = TemporaryDirectory()  # It lasts as long as this object.
        flow.data.prompts.write_into(Path(self._prompts.name))
        found = voices.speakers_in(flow.data.state)
        self.trained_speakers = {**self.trained_speakers, **found}

    def drop_speakers(self, names: Collection[str]) -> None:
        self._dropped = names

    @property
    def speakers(self) -> list[str]:
        return [name for name in super().speakers if name not in self._dropped]

    def conflicts_with_export(self, name: str) -> bool:
        """CosyVoice would load what it has made of the earlier weights, such as a TensorRT plan."""
        return _is_made_of(name.partition("/")[0], NETWORKS.values()) and not name.endswith(".pt")

    def export(self, model: nn.Module, folder: Path) -> None:
        if not self.trained_speakers and self._parts.keys() - {"hifigan"}:
            log.warning("These checkpoints store no speakers. To add some, give --train_data.")
        left_out = self._copy_source(folder)
        write_atomically({folder / f"{name}.pt": each.weights for name, each in self._networks.items()})
        if self.engine.tags:
            copy_tags(self.engine.yaml, folder / TEXT_MODEL_FOLDER)
        for name, each in self._networks.items():
            log.info("Its %s.pt is %s.", name, each.path)
        exported, instruct = replace(self._source, path=folder), voices.instruction_of(self._parts)
        finish(exported, self._source, self.trained_speakers, instruct, self._dropped, self.device)

        self._notes = []
        if left_out:
            self._notes.append(
                f"The export leaves out {', '.join(left_out)} of the model that it started from, since the "
                "weights in them are not the trained ones."
            )
        if prompted := sum("prompt_speech_feat" in each for each in speaker_table(exported).values()):
            self._notes.append(
                f"spk2info.pt has a stored prompt for {prompted} of the voices. A stored prompt holds one "
                "real clip of its speaker, as a mel spectrogram with its transcript, and can be turned back "
                "into sound."
            )

    def export_notes(self) -> Sequence[str]:
        return self._notes

    def export_details(self) -> Mapping[str, object]:
        parts = self._networks.items()
        return {
            "replaced": {
                name: {"file": each.path.name, "step": each.info.get("step")} for name, each in parts
            }
        }

    def _copy_source(self, folder: Path) -> list[str]:
        """Copy what stays of the source, and return the names that hold other weights of a trained part.

        This makes no links, through which a later write could change the source.
        """
        source, left_out = self._source.path, []
        found = contents_of(source)
        skipped = {MANIFEST, _BYTECODE, *(f"{name}.pt" for name in self._networks)}
        if found.made_by:  # The card of an earlier export describes other weights.
            skipped |= {CARD, CARD_BESIDE_README} & found.own.keys()
        names = {path.name for path in source.iterdir() if path != migrations.earlier_work(source)}
        for name in sorted(name for name in names - skipped if not name.startswith(".")):
            if _is_made_of(name, self._networks):
                left_out.append(name)
            elif (source / name).is_dir():
                ignored = shutil.ignore_patterns(_BYTECODE)
                shutil.copytree(source / name, folder / name, copy_function=shutil.copyfile, ignore=ignored)
            elif name != CARD:
                shutil.copyfile(source / name, folder / name)
            elif _SOURCE_CARD not in names:
                shutil.copyfile(source / name, folder / _SOURCE_CARD)
        return left_out


def _is_made_of(name: str, networks: Collection[str]) -> bool:
    """Return whether a file holds weights of any of `networks`, as flow.encoder.fp16.zip and llm.rl.pt do."""
    return any(name in _DERIVED.get(each, ()) or name.startswith(f"{each}.") for each in networks)
