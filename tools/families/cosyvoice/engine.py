"""This module loads what CosyVoice needs to speak, with any of its three networks exchanged."""

import copy
import importlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_128_intdigest

from lockstep.executor import ExecutorError
from lockstep.executor.checkpoint.weights_files import load_weights, read_weights
from lockstep.frontend.corpus.signatures import file_signature
from lockstep.tools.core.errors import SetupError
from lockstep.tools.core.tags import stored_tags

from .batched.synthesis import Synthesis
from .checkpoints import Checkpoint
from .config import Yaml, explained, quiet, take_onnx_path
from .folder import NETWORKS, Folder
from .imports import lean_imports
from .inference import Inputs, Row, generator_of, kept_tokens, speaking
from .parts import drop_text_head, fitted, text_table_size
from .tags import with_tags
from .workarounds import Audio, building_frontend, hiding_gpus, reading_audio, skipping_linear_weights

CPU = torch.device("cpu")
#: The features of the prompts that any engine has used last, by all that they depend on.
_PROMPTS: dict[Hashable, Inputs] = {}
_KEPT_PROMPTS = 256


def module_of(name: str, yaml: Path) -> ModuleType:
    take_onnx_path()
    try:
        with quiet(), lean_imports():
            return importlib.import_module(f"cosyvoice.cli.{name}")
    except ImportError as error:
        raise SetupError(str(explained(error, yaml))) from error


def speaker_table(folder: Folder) -> dict[str, Any]:
    path = folder.path / "spk2info.pt"
    return read_weights(path)[0] if path.is_file() else {}


@cache
def _synthesis_for(yaml_text: str, lent: str | None) -> Synthesis:
    """Engines with the same networks share what they have found out about the checkout."""
    return Synthesis()


class Engine:
    """An Engine builds each network when it first needs it. It changes no random state."""

    def __init__(
        self,
        folder: Folder,
        yaml: Yaml,
        parts: Mapping[str, Checkpoint] | None = None,
        lent: str | None = None,
    ) -> None:
        """`parts` replace the folder's, and an llm brings its tags. The part `lent` comes with each call."""
        self.folder, self._lent, parts = folder, lent, parts or {}
        self._weights = {part: each.weights for part, each in parts.items()}
        #: The tags that the folder's tokenizer is given.
        self.tags = stored_tags(parts["llm"].info) if "llm" in parts and lent != "llm" else ()
        self.yaml = yaml = with_tags(yaml, self.tags)
        self._networks: dict[str, nn.Module] = {}
        names = ("campplus.onnx", f"speech_tokenizer_v{folder.version}.onnx")
        self._onnx_files = [folder.path / name for name in names]
        self._frontends: dict[torch.device, Any] = {}
        self._synthesis = _synthesis_for(yaml.text, lent)

    @cached_property
    def values(self) -> dict[str, Any]:
        """Version 3's vocoder draws a fixed noise as it is built, from where the flow has left off."""
        values = self._run("flow", "hift")
        needed = ("flow", "hift", "get_tokenizer", "feat_extractor", "allowed_special", "sample_rate")
        if lacking := [key for key in needed if values.get(key) is None]:
            raise SetupError(f"{self.yaml.path} has no {lacking[0]}, which CosyVoice needs to speak.")
        return {key: values[key] for key in needed if key != NETWORKS.get(self._lent or "")}

    @property
    def frontend(self) -> Any:
        """CosyVoice's frontend, with its ONNX files on the CPU."""
        return self._frontend(CPU)

    @cached_property
    def text_table_size(self) -> int | None:
        return text_table_size(self._built("llm"))

    @cached_property
    def speakers(self) -> dict[str, Any]:
        return speaker_table(self.folder)

    @contextmanager
    def preparing(self, device: torch.device) -> Iterator[Any]:
        """Yield the frontend. Beside a part that trains, its ONNX files leave the device's memory to that."""
        frontend = self._frontend(CPU if self._lent else device)
        with reading_audio(module_of("frontend", self.yaml.path), self.values["sample_rate"]):
            yield frontend

    def prompt(self, frontend: Any, audio: Audio, text: str) -> Inputs:
        """Return what `add_zero_shot_spk` stores. The features of the same samples are computed once."""
        device = next(device for device, each in self._frontends.items() if each is frontend)
        files = (file_signature(str(file)) for file in self._onnx_files)
        key = self.yaml.text, *files, device.type, xxh3_128_intdigest(audio[0].numpy().tobytes()), audio[1]
        known = _PROMPTS.pop(key, None)
        _PROMPTS[key] = known or frontend.frontend_zero_shot("", "", audio, self.values["sample_rate"], "")
        if len(_PROMPTS) > _KEPT_PROMPTS:
            del _PROMPTS[next(iter(_PROMPTS))]
        tokens, length = frontend._extract_text_token(text)
        return _PROMPTS[key] | {"prompt_text": tokens, "prompt_text_len": length}

    def speak(self, rows: Sequence[Row], device: torch.device, lent: nn.Module) -> list[Tensor]:
        """Give each row its tokens, and return its (N,) samples. There are none if the llm ends at once."""
        with _unchanged(lent):
            networks = [
                _borrowed(lent) if part == self._lent else self._network(part, device) for part in NETWORKS
            ]
            model = self._model(networks, device)
            self._synthesis.write(model, rows)
            return self._synthesis.sounds(model, rows)

    def say(self, rows: Sequence[Row], device: torch.device) -> list[Tensor]:
        """Return what `speak` gives if the llm writes the rows' tokens."""
        model = self._decoder(device)
        with speaking(device):
            rows = [replace(row, tokens=kept_tokens(model, row.inputs, row.tokens)) for row in rows]
        return self._synthesis.sounds(model, rows)

    def from_tokens(self, recordings: Sequence[Tensor], seed: int, device: torch.device) -> list[Tensor]:
        """Send the speech tokens of recordings through the flow and the vocoder, with no prompt."""
        rows = []
        with self.preparing(device) as frontend:
            for samples in recordings:
                audio = samples, self.values["sample_rate"]
                inputs = {"flow_embedding": frontend._extract_spk_embedding(audio)}
                tokens = frontend._extract_speech_token(audio)[0][0].tolist()
                rows.append(Row(inputs, generator_of(seed, device), tokens=tokens))
        return self._synthesis.sounds(self._decoder(device), rows)

    def from_mels(self, recordings: Sequence[Tensor], seed: int, device: torch.device) -> list[Tensor]:
        """Send the mels of recordings through the vocoder."""
        mels = [self.values["feat_extractor"](samples[None])[0].to(device) for samples in recordings]
        generators = [generator_of(seed, device) for _ in mels]
        return self._synthesis.vocoded(self._network("hifigan", device), mels, generators, device)

    def leave_device(self) -> None:
        for network in self._networks.values():
            network.cpu()

    def _frontend(self, device: torch.device) -> Any:
        if device not in self._frontends:
            module, values = module_of("frontend", self.yaml.path), self.values
            if lacking := [file for file in self._onnx_files if not file.is_file()]:
                raise SetupError(
                    f"There is no {lacking[0]}, which CosyVoice needs to speak. Download it again."
                )
            with quiet(), hiding_gpus(), building_frontend(module, device, lazily=True):
                self._frontends[device] = module.CosyVoiceFrontEnd(
                    values["get_tokenizer"],
                    values["feat_extractor"],
                    *map(str, self._onnx_files),
                    "",
                    values["allowed_special"],
                )
        return self._frontends[device]

    def _run(self, *built: str) -> dict[str, Any]:
        with skipping_linear_weights():
            return self.yaml.run_aside(*built)

    def _built(self, part: str) -> nn.Module:
        if part not in self._networks:
            # transformers 5 builds the text model in the precision of its file, which is bf16.
            network = self._run("llm")["llm"].float() if part == "llm" else self.values[NETWORKS[part]]
            try:
                weights = self._weights.pop(part) if part in self._weights else self.folder.weights(part)
                load_weights(network, fitted(weights, network.state_dict()), self.folder.file(part))
            except ExecutorError as error:
                raise SetupError(f"With {self.yaml.path}: {error}") from None
            drop_text_head(network)
            self._networks[part] = network.eval()
        return self._networks[part]

    def _network(self, part: str, device: torch.device) -> Any:
        return self._built(part).to(device)

    def _decoder(self, device: torch.device) -> Any:
        return self._model([None, self._network("flow", device), self._network("hifigan", device)], device)

    def _model(self, networks: Sequence[object], device: torch.device) -> Any:
        name = f"CosyVoice{self.folder.version if self.folder.version > 1 else ''}Model"
        kind = getattr(module_of("model", self.yaml.path), name)
        with hiding_gpus():
            model = kind(*networks)
        model.device = device
        return model


def _borrowed(network: Any) -> Any:
    """Return a GAN's generator as a copy, since version 3's turns some of its weights to float64 for good."""
    if not hasattr(network, "generator"):
        return network
    modules = network.generator.modules()
    shared = {id(each): each for part in modules for each in vars(part).values() if torch.is_tensor(each)}
    return copy.deepcopy(network.generator, shared)


@contextmanager
def _unchanged(network: nn.Module) -> Iterator[None]:
    """Modules replace tables of positions as they run. One from inference mode fails a backward."""
    before = [
        (vars(module), {key: each for key, each in vars(module).items() if torch.is_tensor(each)})
        for module in network.modules()
    ]
    try:
        yield
    finally:
        for attributes, tensors in before:
            attributes.update(tensors)
