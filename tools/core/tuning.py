"""What `lockstep finetune` does to a kind of model, in the words of the commands that it runs."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.executor.checkpoint.weights_files import read_weights, write_weights
from lockstep.frontend.cache import digest, file_hash

from . import exported
from .arguments import flag
from .errors import UsageError
from .networks import CPU
from .outputs import WORK, Listing, check_folder, listing_of, replace_files, scratch_for
from .plugins import names_code
from .trained import Trained
from .voices import prompt_encoder

_MANIFEST = "shipped.json"


@dataclass
class Part:
    """One run of `lockstep train`."""

    words: list[str]
    #: Whether its best weights are chosen by their speech. The last part's are.
    by_speech: bool = True
    #: Recipe values by dotted key, for what the user leaves open.
    defaults: dict[str, Any] = field(default_factory=dict)


class Tuning:
    """For a run, a weights file or an export of any family. `weights` are the chosen files, by part."""

    def __init__(self, flags: Any, overrides: Sequence[str]) -> None:
        self.out: Path = flags.out
        self._trained = trained = Trained.open(Path(flags.pretrained), CPU, flags.config, overrides)
        family, recipe = trained.family, trained.family.recipe
        if not family.speaks or family.dataset == "crops":
            raise UsageError(
                f"{trained.path} does not turn text into speech. To train it further, use `lockstep train "
                "--init_from`."
            )
        codec = getattr(getattr(recipe, "codec", None), "name", None)
        own_code = any(map(names_code, (recipe.model.name, recipe.dataset_name, codec)))
        self._config, self._exports = flag("config", flags.config) * own_code, family.exports and not own_code
        #: Where the source lies.
        self.path = trained.path
        self._start = self._as_weights_file() if self.path.is_dir() else self.path
        #: The source's named voices.
        self.speakers = family.speakers
        #: In the order in which they are trained.
        self.parts = {"run": self._part(flags.config)}

    def check(self) -> None:
        """Fail now on what would fail after training."""
        family = self._trained.family
        check_folder(self.out, exported.written_files(self.out) if self._exports else self._shipped())
        _ = family.vocoder
        if "vocabulary" in family.data.learnt:
            family.data.vocabulary.read("a")  # Its phonemiser may be missing.
        if "speaker_encoder" in family.data.learnt:
            prompt_encoder(family.data)

    def identity(self, part: str) -> str:
        """Of the weights that a part starts from."""
        return file_hash(self._start)

    def beside(self, weights: Sequence[Path]) -> list[str]:
        """For `train` and `score`: the earlier parts, with which the next one speaks."""
        return []

    def speaking(self, weights: Sequence[Path]) -> list[str]:
        """For `synthesize` and `score`. Without any weights, the source speaks."""
        return [*flag("checkpoint", *weights or [self.path]), *self._config]

    def speaking_shipped(self) -> list[str]:
        return self.speaking([self.out])

    def exporting(self, weights: Sequence[Path]) -> list[str] | None:
        """For `export`. None if the model has no export, so that `copy` takes its place."""
        return flag("checkpoint", *weights) if self._exports else None

    def copy(self, weights: Sequence[Path], dropped: Collection[str]) -> None:
        """Make `out` a folder with one checkpoint, which speaks as a run's folder does."""
        trained = Trained.open(weights[0], CPU, self._config[-1] if self._config else None)
        trained.family.drop_speakers(dropped)
        earlier = self._shipped()
        with scratch_for(self.out) as staged:
            info = trained.info | trained.family.data.learnt
            write_weights(staged / "best.pt", read_weights(weights[0])[0], info)
            (staged / _MANIFEST).write_text(json.dumps(listing_of(staged)) + "\n")
            replace_files(staged, self.out, _MANIFEST, earlier)

    def _shipped(self) -> Listing | None:
        try:
            return dict(json.loads((self.out / _MANIFEST).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def _part(self, config: str | None) -> Part:
        family = self._trained.family
        words = [*flag("config", config or family.finetune_recipe), *flag("init_from", self._start)]
        # The source may well speak more clearly than any step, but not in the new voice.
        defaults = {"train_conf.cv_at_start": False, **({} if config else family.finetune_settings)}
        return Part(words, defaults=defaults)

    def _as_weights_file(self) -> Path:
        """Training starts from a weights file, so an export becomes one again."""
        name = digest(self._trained.info, *map(file_hash, sorted(self.path.glob("*.safetensors"))))
        path = self.out / WORK / f"source-{name}.pt"
        if not path.is_file():
            write_weights(path, self._trained.model().state_dict(), self._trained.info)
        return path
