"""Packing a corpus by a recipe's limits, with speaker embeddings if asked."""

from typing import Any

from lockstep.executor.distributed.ranks import choose_device
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.corpus.packing import pack_shards
from lockstep.frontend.speaker.embeddings import SpeakerEmbeddings
from lockstep.frontend.speaker.encoder import SpeakerEncoder, SpeakerEncoderConfig

from ..core.recipe import load_recipe


def pack(args: Any) -> None:
    # Packing should not need a phonemiser, or a language's extra.
    plain = ["text.kind=characters", "text.normalize=false"] * (args.config is None)
    recipe = load_recipe(args.config or "flow_base", [*plain, *args.overrides])

    encoder = None
    if args.embeddings:  # Fail now, not after an hour of indexing.
        encoder = SpeakerEncoder.load(recipe.speaker_encoder.weights, cache_dir=recipe.data.cache_dir)
        encoder.to(choose_device(args.device))
    data = recipe.data.model_copy(update={"trust_durations_above": None})
    corpus = Corpus.load(args.data, data, recipe.mel, recipe.text)
    print(corpus.summary())
    embeddings = {}
    if encoder is not None:
        own, mean = (
            SpeakerEncoderConfig(embedding="utterance"),
            SpeakerEncoderConfig(embedding="speaker_mean"),
        )
        for column, config in (("utt_embedding", own), ("spk_embedding", mean)):
            embeddings[column] = SpeakerEmbeddings(corpus, encoder, config, encoder.device)
    listing = pack_shards(corpus, args.out_dir, args.utts_per_shard, embeddings)
    if corpus.skipped:
        print(f"The skipped rows are listed in {args.out_dir / 'skipped.tsv'}.")
    print(f"Train on it with --train_data {listing}")
