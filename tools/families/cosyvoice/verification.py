"""The last step of an export: CosyVoice's `AutoModel` loads it, learns its speakers, and speaks."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import torch

from lockstep.executor.files import write_atomically
from lockstep.models.errors import ModelError
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.speech import Recording, levelled

from .config import explained, quiet
from .engine import module_of, reading_audio, said, speaker_table
from .folder import Folder
from .speaking import audio_of, usual_instruction
from .voices import Speaker

log = logging.getLogger("lockstep.tools")

_TEXT, _SEEDS = "Hello, how are you?", 5


def finish(
    folder: Folder,
    source: Folder,
    speakers: Mapping[str, Speaker],
    instruct: str | None,
    dropped: Collection[str],
) -> None:
    """`folder` is the new copy of `source`. `instruct` is what its llm was trained with."""
    loader = module_of("cosyvoice", source.yaml)
    try:
        with quiet():
            loaded = loader.AutoModel(model_dir=str(folder.path))
    except Exception as error:  # The YAML's code can fail in any way.
        reason = explained(error, source.yaml)
        raise UsageError(f"CosyVoice cannot load the export, so none was written: {reason}") from error
    frontend, table = loaded.frontend, speaker_table(source)
    table, speakers = (
        {name: each[name] for name in each if name not in dropped} for each in (table, speakers)
    )

    def lead(speaker: Speaker | None) -> str:
        return usual_instruction(speaker.instruct if speaker else None, instruct) * (folder.version == 3)

    with reading_audio(module_of("frontend", source.yaml)):
        for name, speaker in speakers.items():
            if name in table:
                log.info("The speaker %s replaces the one of that name in %s.", name, source.path)
            table[name] = {"embedding": speaker.embedding} | _prompt(loaded, name, speaker, lead(speaker))
        if speakers or dropped:
            write_atomically({folder.path / "spk2info.pt": table})
        frontend.spk2info = table = speaker_table(folder)
        name = next((name for name in (*speakers, *table) if "embedding" in table[name]), "")
        if not name:
            table[name] = {"embedding": torch.ones(1, 192)}
        inputs = frontend.frontend_sft(lead(speakers.get(name)) + _TEXT, name)
    _speak(loaded, inputs)
    if speakers:
        name, speaker = next(iter(speakers.items()))
        text = f"{lead(speaker)!r} + text" if lead(speaker) else "text"
        log.info("It has %d new speakers. Call inference_sft(%s, %r).", len(speakers), text, name)


def _prompt(loaded: Any, name: str, speaker: Speaker, lead: str) -> dict[str, Any]:
    """What `zero_shot_spk_id` takes."""
    if speaker.prompt is None:
        return {}
    if not speaker.prompt.is_file():
        log.warning("%s gets no prompt, since %s is gone. --train_data finds another.", name, speaker.prompt)
        return {}
    loaded.add_zero_shot_spk(lead + speaker.prompt_text, audio_of(Recording.of_file(speaker.prompt)), name)
    return {key: value.cpu().clone() for key, value in loaded.frontend.spk2info[name].items()}


def _speak(loaded: Any, inputs: dict[str, Any]) -> None:
    for seed in range(_SEEDS):
        torch.manual_seed(seed)
        try:
            samples, _ = said(loaded.model, inputs)
            if len(samples):
                seconds = len(levelled(samples)) / loaded.sample_rate
                return log.info("CosyVoice's AutoModel has loaded it, and spoken for %.1f seconds.", seconds)
        except ModelError as error:
            raise UsageError(f"The export does not speak, so none was written: {error}.") from error
    log.warning("CosyVoice's AutoModel loads it, but its llm ended at once in all of %d tries.", _SEEDS)
