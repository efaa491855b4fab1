"""Reading a prompt, and finding the speaker encoder that may turn it into a voice."""

import os
from pathlib import Path

import numpy as np
import torch

from lockstep.frontend import Corpus, SpeakerEncoder
from lockstep.frontend.audio import decode_opening, resample
from lockstep.frontend.speaker.embeddings import stored_embedding
from lockstep.frontend.speaker.encoder import RATE

from .errors import UsageError
from .speech_data import SpeechTask

PROMPT_SECONDS = 30  # More tells nothing new about a voice, and costs memory.
_TRIED_CLIPS = 8
#: The least median cosine between a stored embedding and what its maker gives for the clip.
_LEAST_COSINE = {"utt_embedding": 0.9, "spk_embedding": 0.6}


def read_prompt(path: str | Path) -> torch.Tensor:
    """The (N,) samples that are used, at the speaker encoder's rate."""
    samples, rate = decode_opening(os.fspath(path), PROMPT_SECONDS)
    return resample(torch.from_numpy(samples), rate, RATE)


def prompt_encoder(task: SpeechTask) -> SpeakerEncoder:
    """The recipe's encoder, once it is known to have made the embeddings that the model was trained on."""
    learnt = task.learnt.get("speaker_encoder", {})
    if learnt.get("identity") == "stored":
        if not os.path.exists(shard := learnt.get("shard", "")):
            raise UsageError(
                "The model was trained on stored embeddings, so a prompt needs the encoder that made them, "
                f"and {f'there is no {shard}' if shard else 'no shard is known'} to try it on. "
                "Give one of the training shards as --stored_embeddings."
            )
        _try_encoder(task, shard)
        task.learnt["speaker_encoder"] = learnt | {"identity": task.encoder.identity}
    return task.encoder


def _try_encoder(task: SpeechTask, shard: str) -> None:
    recipe, dim = task.recipe, task.learnt["speaker_encoder"]["dim"]
    if task.encoder.dim != dim:
        finding = f"they have {dim} values, and it gives {task.encoder.dim}"
    else:
        corpus = Corpus.load([shard], recipe.data, recipe.mel, check=False, train=False)
        column = next((name for name in _LEAST_COSINE if corpus.has(name).any()), None)
        if column is None:
            raise UsageError(f"{shard} holds no embeddings. Give a training shard as --stored_embeddings.")
        cosines = [
            stored_embedding(clip, column, dim) @ task.encoder.embed(corpus.audio(row, RATE))[0].cpu().numpy()
            for row, clip in corpus.read(np.flatnonzero(corpus.has(column))[:_TRIED_CLIPS], [column])
        ]
        if np.median(cosines) >= _LEAST_COSINE[column]:
            return
        finding = f"for clips of {shard}, its own have a cosine of {np.median(cosines):.2f} to them"
    raise UsageError(
        f"The speaker encoder {recipe.speaker_encoder.weights} did not make the embeddings that the model "
        f"was trained on: {finding}. Set speaker_encoder.weights to the one that did."
    )
