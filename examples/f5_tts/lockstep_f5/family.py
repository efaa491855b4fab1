"""This is what Lockstep knows about F5-TTS.

Lockstep imports this module to ask about any `--pretrained` folder. The package takes seconds to import, so
`inputs` and `network` are imported only where they are used.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

import lockstep
from lockstep import Feature, Request, Row, Rows, UsageError

from . import folder as files

if TYPE_CHECKING:
    from .network import Batch, Network

log = logging.getLogger("lockstep.f5_tts")


class F5(lockstep.Family["Network"]):
    """The state holds the `symbols` and the `architecture`, so a checkpoint speaks without its source."""

    class Settings(lockstep.ModelSettings):
        pretrained: str
        #: This is the name of one of the package's configs, or the settings under its `arch`.
        architecture: str | files.Architecture | None = None

    settings: Settings
    published_files = f"a safetensors file of F5-TTS, and its {files.VOCAB}"
    finetune_recipe = str(Path(__file__).with_name("finetune.yaml"))
    recipe_defaults = {
        "text.normalize": False,
        "synthesis.steps": 32,
        "synthesis.guidance": 2.0,
        "synthesis.vocoder": "vocos",
    }
    request_keys = ("seed", "max_characters", "steps", "guidance", "speed")
    stores_prompts = True
    weight_unit = "frames"
    memory_advice = "Lower data.max_frames, and raise train_conf.batches_per_step to keep the step's size."

    # The model

    @classmethod
    def owns(cls, folder: Path) -> bool:
        return (folder / files.VOCAB).is_file() and bool(files.weights_files(folder))

    @property
    def source(self) -> Path:
        return Path(self.settings.pretrained)

    @property
    def architecture(self) -> files.Architecture:
        chosen = self.settings.architecture or self.state.get("architecture")
        return chosen if isinstance(chosen, dict) else files.read_architecture(self.source, chosen)

    @property
    def symbols(self) -> list[str]:
        return self.state.get("symbols") or files.read_symbols(self.source)

    def build(self) -> "Network":
        from .network import Network

        mel, text = self.recipe.mel, self.recipe.text
        if mel != type(mel)() or text.normalize or text.kind != "characters":
            raise UsageError("F5-TTS has its own inputs. Leave out mel, text.kind and text.normalize.")
        return Network(self.architecture, len(self.symbols))

    def load_pretrained(self, model: "Network") -> bool:
        weights = files.read_weights(self.source)
        table = weights[files.TABLE].float()
        if count := max(0, len(self.symbols) + 1 - len(table)):
            generator = torch.Generator().manual_seed(self.recipe.train_conf.seed)
            rows = table.mean() + table.std() * torch.randn(count, table.shape[1], generator=generator)
            weights[files.TABLE], model.untrained_keys = torch.cat([table, rows]), [files.TABLE]
        self.load(model, weights, self.source)
        return True

    def export(self, model: "Network", folder: Path) -> Mapping[str, object]:
        super().export(model, folder)
        files.write_description(folder, self.symbols, self.architecture)
        return {"model.pretrained": Path(".")}

    def export_notes(self) -> Sequence[str]:
        return [
            f"The package f5-tts takes model.safetensors, {files.VOCAB} and {files.CONFIG}. The published "
            "weights of F5-TTS are under CC BY-NC, which bars commercial use of a model tuned from them."
        ]

    # The data

    def learn(self, rows: Rows) -> None:
        from .inputs import symbols_of

        known = self.symbols
        if new := sorted({symbol for row in rows for symbol in symbols_of(row.text)} - {*known}):
            log.info("New in %s: %s", files.VOCAB, " ".join(map(repr, new)))
        self.state.update(symbols=known + new, architecture=self.architecture)

    @cached_property
    def _ids(self) -> dict[str, int | None]:
        """This has each symbol's id, and None for the unknown symbols that have had their warning."""
        return {symbol: number for number, symbol in enumerate(self.symbols)}

    def ids_of(self, text: str) -> list[int]:
        """Return the ids of a text's known symbols. The package would make each unknown one a space."""
        from .inputs import symbols_of

        symbols = symbols_of(text)
        if unknown := sorted({*symbols} - self._ids.keys()):
            log.warning("This model has not learnt %s, and leaves that out.", " ".join(map(repr, unknown)))
            self._ids.update(dict.fromkeys(unknown))
        return [number for symbol in symbols if (number := self._ids[symbol]) is not None]

    def tokenize(self, text: str, language: str) -> list[int | None]:
        from .inputs import symbols_of

        return list(map(self._ids.get, symbols_of(text)))

    def features(self, train: bool) -> Mapping[str, Feature]:
        from .inputs import RATE, mel_of

        def mel(row: Row) -> Tensor:
            return mel_of(row.samples(RATE))

        return {"mel": Feature(mel, "F5-TTS", columns=["audio"], version=1, in_workers=True)}

    def collate(self, rows: Sequence[Row]) -> "Batch":
        from .inputs import MOST_FRAMES
        from .network import draw, stack

        drawn = []
        for row in rows:
            mel, ids = row.feature("mel"), self.ids_of(row.text)
            if not len(ids) <= len(mel) <= MOST_FRAMES:
                row.drop(f"it has {len(mel)} frames, and F5-TTS needs {len(ids)} to {MOST_FRAMES}")
            drawn.append(draw(mel, ids, row.seed))
        return stack(drawn)

    # Speech

    def check_speaking(self) -> None:
        _ = self.architecture, self.symbols
        super().check_speaking()

    def prepare(self, request: Request) -> Sequence[Request]:
        from .inputs import MOST_FRAMES, Prompt

        said = (request.prompt_text or "").strip()
        if request.prompt is None or not said:
            raise UsageError("F5-TTS continues its prompt. Give what that says as prompt_text.")
        symbols = self.symbols
        known = "".join(symbols[number] for number in self.ids_of(request.text))
        if any(map(str.isalpha, request.text)) and not any(map(str.isalpha, known)):
            raise UsageError(f"This model has learnt no letter of {request.text!r}. Fine-tune it on some.")
        prompt, pieces = Prompt.of(request.prompt, said), []
        for number, sentence in enumerate(request.sentences()):
            ids = self.ids_of(prompt.text + sentence.text)
            if (frames := prompt.frames_with(sentence.text, request.settings.speed)) > MOST_FRAMES:
                raise UsageError("A sentence would be too long. Check prompt_text, or lower max_characters.")
            pieces.append(request.piece(number, sentence.text, (prompt, ids, frames)))
        return pieces

    def mel(self, model: "Network", request: Request) -> Tensor:
        (prompt, ids, frames), settings = request.prepared, request.settings
        mel, _ = model.sample(
            prompt.samples[None].to(model.device),
            torch.tensor([ids], device=model.device),
            frames,
            steps=settings.steps,
            cfg_strength=settings.guidance,
            sway_sampling_coef=-1,
        )
        return mel[0, prompt.frames :].float()

    def speak(self, model: "Network", request: Request) -> Tensor:
        return self.vocoder(self.mel(model, request).to(self.device)) * request.prepared[0].gain

    def resynthesize(self, samples: Tensor) -> Tensor:
        from .inputs import mel_of

        return self.vocoder(mel_of(samples).to(self.device))
