"""In an export's last step, CosyVoice's `AutoModel` loads it, learns its speakers, and speaks."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from lockstep.executor.files import write_atomically
from lockstep.frontend.text.vocabulary import TextConfig
from lockstep.models.errors import ModelError
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.speech import Recording, levelled

from .batched.synthesis import Synthesis
from .config import explained, quiet
from .defaults import defaults_of, write_defaults
from .engine import CPU, module_of, speaker_table
from .folder import Folder
from .inference import Inputs, Row, generator_of, speaking, speech_tokens, write_alone
from .parts import drop_text_head
from .speaking import audio_of, prompt_text
from .texts import TextRules
from .voices import Speaker
from .workarounds import (
    Step,
    building_frontend,
    cached_steps,
    hiding_gpus,
    reading_audio,
    with_whole_mask,
    wrapping_steps,
)

log = logging.getLogger("lockstep.tools")

_TEXT, _SEEDS = "Hello, how are you?", 5
#: So many of the llm's steps are compared with one whole pass.
_STEPS = 4
#: They may differ by this share of its norm. A GPU may round its products to TF32.
_TOLERANCE, _GPU_TOLERANCE = 1e-4, 0.03
_WORKING_VERSION = "transformers==4.51.3"


def finish(
    folder: Folder,
    source: Folder,
    speakers: Mapping[str, Speaker],
    instruct: str | None,
    dropped: Collection[str],
    device: torch.device = CPU,
) -> None:
    """`folder` is the new copy of `source`. `instruct` is what its llm was trained with."""
    loaded = _load(folder, source, device)
    frontend, rules = loaded.frontend, TextRules(TextConfig().normalizer, folder.version)
    table, speakers = _without(speaker_table(source), dropped), _without(speakers, dropped)
    defaults = _without(defaults_of(source, speakers, instruct), dropped)
    write_defaults(folder, defaults)

    def lead(name: str) -> str:
        return rules.instruction(defaults.get(name, defaults[""]).instruct)

    with reading_audio(module_of("frontend", source.yaml), loaded.sample_rate):
        for name, speaker in speakers.items():
            if name in table:
                log.info("The speaker %s replaces the one of that name in %s.", name, source.path)
            text = prompt_text(rules, speaker.prompt_text, speaker.language, lead(name))
            table[name] = {"embedding": speaker.embedding} | _prompt(loaded, name, speaker, text)
        if speakers or dropped:
            write_atomically({folder.path / "spk2info.pt": table})
        frontend.spk2info = table = speaker_table(folder)
        name = next((name for name in (*speakers, *table) if "embedding" in table[name]), "")
        if not name:
            table[name] = {"embedding": torch.ones(1, 192)}
        inputs = frontend.frontend_sft(lead(name) + _TEXT, name)
    _check_speech(loaded, inputs)
    if speakers:
        name = next(iter(speakers))
        text = f"{lead(name)!r} + text" if lead(name) else "text"
        log.info("It has %d new speakers. Call inference_sft(%s, %r).", len(speakers), text, name)


def _without(table: Mapping[str, Any], dropped: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name not in dropped}


def _load(folder: Folder, source: Folder, device: torch.device) -> Any:
    loader = module_of("cosyvoice", source.yaml)
    try:
        with quiet(), hiding_gpus(), building_frontend(module_of("frontend", source.yaml), device):
            loaded = loader.AutoModel(model_dir=str(folder.path))
    except Exception as error:  # The YAML's code can fail in any way.
        reason = explained(error, source.yaml)
        raise UsageError(f"CosyVoice cannot load the export, so none was written: {reason}") from error
    model = loaded.model
    model.device = device
    drop_text_head(model.llm)
    for network in (model.llm, model.flow, model.hift):
        network.to(device)
    return loaded


def _prompt(loaded: Any, name: str, speaker: Speaker, text: str) -> dict[str, Any]:
    """Return what `zero_shot_spk_id` takes."""
    if not speaker.had_prompt:
        return {}
    if speaker.prompt is None:
        log.warning("%s gets no prompt, since its file is gone. --train_data finds another.", name)
        return {}
    loaded.add_zero_shot_spk(text, audio_of(Recording.of_file(speaker.prompt)), name)
    return {key: value.cpu().clone() for key, value in loaded.frontend.spk2info[name].items()}


def _check_speech(loaded: Any, inputs: Inputs) -> None:
    """Refuse an export that Lockstep cannot speak with, and warn if unchanged CosyVoice cannot do so here."""
    model = loaded.model
    try:
        unchanged = _fault_of_cached_steps(model, inputs, mended=False)
    except ModelError as error:
        unchanged = f"stops with an error: {error.__cause__}"
    model.llm.float()  # transformers 5 builds the text model in the precision of its file, which is bf16.
    try:
        _speak(loaded, inputs)
        mended = _fault_of_cached_steps(model, inputs, mended=True)
    except ModelError as error:
        raise UsageError(f"The export does not speak, so none was written: {error}.") from error
    if not (mended or unchanged):
        return
    installed = f"transformers {metadata.version('transformers')}"
    if mended:
        raise UsageError(
            f"No export was written. Under {installed}, this checkout of CosyVoice {mended}. "
            f"Install {_WORKING_VERSION}."
        )
    log.warning(
        "The export is sound, and Lockstep speaks with it. But under the installed %s, unchanged CosyVoice "
        "%s. Install %s wherever CosyVoice itself is to speak.",
        *(installed, unchanged, _WORKING_VERSION),
    )


def _speak(loaded: Any, inputs: Inputs) -> None:
    model = loaded.model
    for seed in range(_SEEDS):
        write_alone(model, row := Row(inputs, generator_of(seed, model.device)))
        (samples,) = Synthesis().sounds(model, [row])
        if len(samples):
            seconds = len(levelled(samples)) / loaded.sample_rate
            return log.info("CosyVoice's AutoModel has loaded it, and spoken for %.1f seconds.", seconds)
    log.warning("CosyVoice's AutoModel loads it, but its llm ended at once in all of %d tries.", _SEEDS)


class _Compared(Exception):
    """This ends the llm's inference once it has taken enough steps."""


def _fault_of_cached_steps(model: Any, inputs: Inputs, mended: bool) -> str | None:
    """Run the first steps of CosyVoice's own inference, and say how they differ from a pass without a cache.

    Training runs only whole passes, so its losses do not show such a fault.
    """
    if not cached_steps(model.llm):
        return None
    read: list[Tensor] = []
    states: list[Tensor] = []
    share = 0.0

    def comparing(step: Step) -> Step:
        def compared(xs: Tensor, masks: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
            nonlocal share
            result = (own if mended else step)(xs, masks=masks, cache=cache)
            read.append(xs)
            states.append(result[0])
            if len(read) < _STEPS:
                return result
            whole = own(torch.cat(read, 1), masks, None)[0][:, 1 - _STEPS :].float()
            share = float((torch.cat(states[1:], 1) - whole).norm() / whole.norm())
            raise _Compared

        own = with_whole_mask(step)
        return compared

    never_ending = patch.object(model.llm, "sampling", lambda *_: 0, create=True)
    with speaking(model.device), never_ending, wrapping_steps(model.llm, comparing), suppress(_Compared):
        speech_tokens(model, inputs)
    if share <= (_TOLERANCE if model.device.type == "cpu" else _GPU_TOLERANCE):
        return None
    return f"speaks gibberish: its llm's cached steps differ from the whole pass by {share:.2g} of its norm"
