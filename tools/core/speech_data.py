"""A speech corpus as a family's data gives it a vocabulary, speaker embeddings, statistics and batches."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.loading.batching import Batching
from lockstep.frontend.loading.crops import crop_batching
from lockstep.frontend.loading.loader import CorpusLoader
from lockstep.frontend.loading.sharded import LoaderOptions
from lockstep.frontend.loading.speech import SpeechBatches
from lockstep.frontend.mel import MelConfig
from lockstep.frontend.speaker.embeddings import SpeakerEmbeddings
from lockstep.frontend.speaker.voices import UNNAMED, pack_voices, usual_languages
from lockstep.frontend.text.vocabulary import Vocabulary

from .data import OWN_STATE, Data, State
from .errors import UsageError
from .rows import Rows

if TYPE_CHECKING:
    from .family.data import Preprocessing

log = logging.getLogger("lockstep.tools")

#: This is what `Family.select` gives.
Selected = Corpus | Rows
#: The index drops rows with more characters than frames. With frames this short it leaves that to a family.
_SHORT_FRAMES = MelConfig(hop_length=24)


class SpeechData(Data[Selected]):
    memory_advice = (
        "Lower data.max_frames or data.max_seconds, and raise train_conf.batches_per_step to keep the step's "
        "size; or set model.activation_checkpointing=true or train_conf.parallel=fsdp."
    )

    def __init__(self, family: "Preprocessing", state: State) -> None:
        super().__init__(family, state)
        self._has_tokens = self.recipe.dataset_name == "speech_tokens"
        self._has_mels = not (self._has_tokens or family.makes_batches)
        self._has_embeddings = "embedding" in family.batch_keys and not family.makes_batches
        if not family.makes_batches:
            self.weight_unit = "tokens" if self._has_tokens else "frames"
        self._embeddings: dict[Corpus, SpeakerEmbeddings] = {}
        #: This is how the training data was read. The CV data, which comes next, is read in the same way.
        self._train_text: Vocabulary | None = None

    def read(self, sources: Sequence[str], *, train: bool, resuming: State | None = None) -> Selected:
        if self._has_embeddings and not self.recipe.speaker_encoder.stored:
            _ = self.encoder  # Fail now, not after an hour of indexing.
        stored = self.state.get("vocabulary")
        tags = self.recipe.new_tokens
        if (
            resuming is not None
            and stored
            and self.vocabulary != Vocabulary.from_dict(stored).with_tags(tags)
        ):
            raise UsageError(
                "Cannot resume, because text.normalize, edges, language or languages has changed. "
                "Undo that, or start a new model_dir with --init_from."
            )
        # A checkpoint keeps its phonemiser, and its tokenizer, whose file may be gone.
        keeps = stored and self.vocabulary.kind == self.recipe.text.kind
        text = self.vocabulary.with_symbols(()) if keeps else Vocabulary.empty(self.recipe.text)
        corpus = self._load(sources, text.with_tags(tags), train=train, is_new=resuming is None)
        return self.family.select(corpus.for_run(resuming), train=train)

    def index(self, sources: Sequence[str], train: bool, vocabulary: Vocabulary | None) -> Corpus:
        text = vocabulary or Vocabulary.empty(self.recipe.text)
        return self._load(sources, text.with_tags(self.recipe.new_tokens), train=train)

    def _load(
        self,
        sources: Sequence[str],
        text: Vocabulary | None,
        *,
        train: bool,
        is_new: bool = True,
    ) -> Corpus:
        mel, text = self.recipe.mel, text if train or self._train_text is None else self._train_text
        if self.family.own_frontend:
            mel, text = _SHORT_FRAMES, None
        corpus = Corpus.load(
            sources, self.recipe.data, mel, text, check=False, train=train, detect_language=is_new
        )
        if train and corpus.vocabulary().normalizer.unnamed_languages:
            self._train_text = corpus.vocabulary().with_symbols(())
        self.family.indexed(corpus)
        return corpus

    def check(self, rows: Rows, vocabulary: Vocabulary, train: bool) -> None:
        """The batching and the stored embeddings refuse, as they are set up, a corpus that is of no use."""
        rows.corpus.check()
        self.family.check_data(rows, train)
        if self._has_tokens:
            SpeechBatches(rows.corpus, vocabulary, speech_tokens=True).batching()
        if self.recipe.speaker_encoder.stored and self._has_embeddings:
            self._embeddings_of(rows.corpus)

    def corpus_of(self, data: Selected) -> Corpus:
        return data if isinstance(data, Corpus) else data.kept_corpus

    def origins(self, data: Selected) -> np.ndarray:
        """Return the sources of all rows, so that a clip that breaks in mid-run changes none of them."""
        return _whole(data).column("origin")

    def identity(self, data: Selected) -> State:
        reads_all = self.recipe.train_conf.dpo or self.family.own_frontend or self.family.collates
        return _whole(data).extended_identity if reads_all else _whole(data).identity

    def without(self, train: Selected, cv: Selected) -> Selected:
        rest = _whole(train).without(_whole(cv))
        return train if rest is _whole(train) else self.family.select(rest, train=True)

    def hold_out(self, data: Selected) -> tuple[Selected, Selected | None]:
        return self.family.hold_out(self._rows(data)) or (data, None)

    def subset(self, data: Selected, count: int) -> Selected:
        rows = self._rows(data).sample(count)
        log.info("Overfitting on %.2000s.", ", ".join(rows.kept_corpus.table["utt"].to_pylist()))
        return rows

    def report(self, data: Selected, name: str, folder: Path | None) -> None:
        rows = self._rows(data)
        for line in (f"{name}: {rows.summary()}", *rows.corpus.advice()):
            log.info("%s", line)
        if (rows.corpus.skipped or rows.dropped) and folder is not None:
            rows.write_report(folder / f"skipped_{name}.tsv")
            log.info("The skipped rows are listed in %s.", folder / f"skipped_{name}.tsv")

    def _rows(self, data: Selected) -> Rows:
        return Rows(data, self.vocabulary) if isinstance(data, Corpus) else data

    # From rows to batches

    def _loader(self, data: Selected, options: LoaderOptions) -> CorpusLoader:
        if self.family.makes_batches:
            return CorpusLoader(_whole(data), self.family.batching(self._rows(data), options.train), options)
        corpus = self.corpus_of(data)
        return CorpusLoader(corpus, self._built_in_batching(corpus, options.train), options)

    def _built_in_batching(self, corpus: Corpus, train: bool) -> Batching:
        batches = SpeechBatches(
            corpus,
            self.vocabulary,
            self._embeddings_of(corpus) if self._has_embeddings else None,
            labels=self.state.get("labels", {}),
            speech_tokens=self._has_tokens,
            pairs=train and self.recipe.train_conf.dpo is not None,
            wav_16k="wav_16k" in self.family.batch_keys and not self._has_tokens,
            feature_cache_gb=self.recipe.loader.feature_cache_gb,
            mel_device=self.device if self._mel_on_device(corpus) else None,
        )
        return batches.batching()

    def _embeddings_of(self, corpus: Corpus) -> SpeakerEmbeddings:
        if corpus not in self._embeddings:
            config = self.recipe.speaker_encoder
            encoder = None if config.stored else self.encoder
            self._embeddings[corpus] = SpeakerEmbeddings(corpus, encoder, config, self.device)
        return self._embeddings[corpus]

    def _mel_on_device(self, corpus: Corpus) -> bool:
        """Decide by the settings and the corpus alone, so that what happens to be cached changes no bit."""
        loader = self.recipe.loader
        if loader.mel_on_device is not None or self.device.type != "cuda" or self._has_tokens:
            return bool(loader.mel_on_device)
        size = int(corpus.column("frames").sum(dtype="int64")) * corpus.mel.n_mels * 4 / 1e9
        if size > loader.feature_cache_gb > 0:
            log.info(
                "The mels take %.0f GB, more than loader.feature_cache_gb (%g). So every epoch decodes the "
                "audio, and the GPU computes them.",
                *(size, loader.feature_cache_gb),
            )
        return size > loader.feature_cache_gb

    # The data state

    def learn(self, data: Selected) -> None:
        family, corpus = self.family, self.corpus_of(data)
        if not family.own_frontend:
            self._learn_languages(corpus)  # It reads the source's vocabulary, which the next call replaces.
            self._learn_symbols(corpus)
            self._learn_voices(corpus)
        if family.stores_prompts:
            self.prompts.choose(self._rows(data))
        family.learn(self._rows(data))
        try:  # The run must see the very values that a load will give, in which a tuple is a list.
            self.state[OWN_STATE] = json.loads(json.dumps(family.state, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The state of {type(family).__name__} may hold only strings, finite numbers, lists and "
                f"dicts: {error}. Convert a tensor with `tolist`."
            ) from None

    def _learn_languages(self, corpus: Corpus) -> None:
        """Learn each speaker's usual language. Voices of the source that the corpus lacks keep theirs."""
        state, labels, setting = self.state, corpus.labels(), self.recipe.text.language
        stored = state.get("vocabulary")
        earlier = Vocabulary.from_dict(stored).normalizer.language if stored else setting
        if not labels["language"] and "languages" not in state and earlier == setting:
            return
        before, unlabelled = state.get("languages", {}), "" if earlier == setting else earlier
        old = {*state.get("labels", {}).get("speaker", ()), *state.get("voices", ())} - {*labels["speaker"]}
        kept = {name: before.get(name, before.get("", "")) or unlabelled for name in sorted(old)}
        columns = (corpus.table[name].to_pylist() for name in ("speaker", "language"))
        state["languages"] = kept | usual_languages(*columns)

    def _learn_symbols(self, corpus: Corpus) -> None:
        state, vocabulary, labels = self.state, corpus.vocabulary(), corpus.labels()
        if "vocabulary" in state:
            known, vocabulary = len(self.vocabulary), self.vocabulary.extended(vocabulary)
            if len(vocabulary) > known:
                log.info("New in the vocabulary: %s", " ".join(map(repr, vocabulary.symbols[known - 2 :])))
        state["vocabulary"] = vocabulary.to_dict()
        old = state.get("labels", {})
        state["labels"] = {kind: list(dict.fromkeys([*old.get(kind, []), *labels[kind]])) for kind in labels}

    def _learn_voices(self, corpus: Corpus) -> None:
        """Learn the statistics, and for each speaker a mean embedding or else the label of their rows."""
        state = self.state
        if self._has_mels and "mel_statistics" not in state:
            state["mel_statistics"] = dict(zip(("mean", "std"), corpus.mel_statistics(), strict=True))
        if self.family.makes_batches and not self.family.stores_prompts:
            names = corpus.labels()["speaker"] or [""]
            state["voices"] = state.get("voices", {}) | {name or UNNAMED: name for name in names}
        if not self._has_embeddings:
            return
        if "speaker_encoder" not in state:
            embeddings = self._embeddings_of(corpus)
            mean, std = (each.tolist() for each in embeddings.statistics())
            state["speaker_encoder"] = {"dim": embeddings.dim, "mean": mean, "std": std}
        # Note what made this run's embeddings, or where some lie to try an encoder on.
        if self.recipe.speaker_encoder.stored:
            maker = {"identity": "stored", "shard": corpus.table["path"][0].as_py()}
        else:
            maker = {"identity": self.encoder.identity}
        state["speaker_encoder"] = {
            key: state["speaker_encoder"][key] for key in ("dim", "mean", "std")
        } | maker
        if self._has_mels:
            state["voices"] = state.get("voices", {}) | pack_voices(
                self._embeddings_of(corpus).speaker_means()
            )

    def settings(self) -> dict[str, Any]:
        mel = {} if self._has_tokens else {"mel": self.recipe.mel.model_dump(exclude={"preset"})}
        return mel | self._text_settings()

    def input_settings(self) -> object:
        sections = {"model", *self.family.sections}
        return self.recipe.model_dump(mode="json", include=sections) if self.family.makes_batches else None

    def symbols(self) -> dict[str | int, Sequence[str]]:
        labels: dict[str | int, Sequence[str]] = {
            f"{kind}_id": names for kind, names in self.state.get("labels", {}).items()
        }
        return {"text": self.state.get("vocabulary", {}).get("symbols") or [], **labels}

    def loss_scale(self) -> dict[str, object]:
        return {"mel statistics": self.state.get("mel_statistics")}

    def sizes(self) -> dict[str, int]:
        sizes = {"vocab_size": len(self.vocabulary), "n_mels": self.recipe.mel.n_mels}
        sizes |= {f"{kind}s": len(names) for kind, names in self.state.get("labels", {}).items()}
        return sizes | (
            {"embedding_dim": self.state["speaker_encoder"]["dim"]} if self._has_embeddings else {}
        )

    def statistics(self) -> dict[str, tuple[Tensor, Tensor]]:
        found = {"mel": self.state.get("mel_statistics"), "embedding": self.state.get("speaker_encoder")}
        return {kind: (torch.tensor(of["mean"]), torch.tensor(of["std"])) for kind, of in found.items() if of}


class CropData(SpeechData):
    """CropData gives a vocoder seeded crops of a corpus's samples, with their mels. It learns no text."""

    memory_advice = "Lower data.max_frames, and raise train_conf.batches_per_step to keep the step's size."

    def __init__(self, family: "Preprocessing", state: State) -> None:
        super().__init__(family, state)
        self._has_embeddings, self.weight_unit = False, "crops"

    def read(self, sources: Sequence[str], *, train: bool, resuming: State | None = None) -> Selected:
        return self.family.select(self._load(sources, None, train=train).for_run(resuming), train=train)

    def _built_in_batching(self, corpus: Corpus, train: bool) -> Batching:
        return crop_batching(corpus, self.recipe.dataset.crop_frames)

    def learn(self, data: Selected) -> None:
        pass

    def settings(self) -> dict[str, Any]:
        return {"mel": self.recipe.mel.model_dump(exclude={"preset"})}

    def sizes(self) -> dict[str, int]:
        return self.recipe.mel.model_dump(include={"sample_rate", "n_mels", "n_fft", "hop_length", "center"})


def _whole(data: Selected) -> Corpus:
    return data if isinstance(data, Corpus) else data.corpus
