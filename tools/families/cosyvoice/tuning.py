"""What `lockstep finetune` does to a CosyVoice folder: the flow learns the voice, then the llm its manner."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep.frontend.cache import digest, file_hash
from lockstep.tools.core.arguments import flag, setting
from lockstep.tools.core.tuning import Part, Tuning

from .config import Yaml
from .engine import Engine, module_of, speaker_table
from .export import check_out
from .folder import Folder


class CosyVoiceTuning(Tuning):
    def __init__(self, flags: Any, overrides: Sequence[str]) -> None:
        self._folder = folder = Folder.named(flags.pretrained, "a run or an export of Lockstep's, ")
        self.out, self.path, self.speakers = flags.out, folder.path, list(speaker_table(folder))
        self._pretrained = flag("pretrained", flags.pretrained)
        self._yaml = Path(flags.config).expanduser() if flags.config else folder.yaml
        words = [*self._pretrained, *flag("config", flags.config)]
        # The llm comes last, so that it is judged through the flow that it is shipped with.
        self.parts = {
            part: Part(["--model", part, *words], by_speech=part == "llm") for part in ("flow", "llm")
        }

    def check(self) -> None:
        folder = self._folder
        check_out(self.out, folder, [])
        module_of("cosyvoice", folder.yaml)
        _ = Engine(folder, Yaml.of(None, folder, folder.path)).frontend

    def identity(self, part: str) -> str:
        folder = self._folder
        return digest(*map(file_hash, (folder.file(part), self._yaml, *sorted(folder.path.glob("*.onnx")))))

    def beside(self, weights: Sequence[Path]) -> list[str]:
        return [setting("listening.checkpoints", list(map(str, weights)))] * bool(weights)

    def speaking(self, weights: Sequence[Path]) -> list[str]:
        return [*self._pretrained, *flag("checkpoint", *weights)]

    def speaking_shipped(self) -> list[str]:
        return flag("pretrained", self.out)

    def exporting(self, weights: Sequence[Path]) -> list[str]:
        return self.speaking(weights)
