"""Pack a corpus in any format into Parquet shards with a data.list, as CosyVoice lays them out."""

import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from executor.ranks import choose_device
from frontend import Corpus, SpeakerEmbeddings, SpeakerEncoder, SpeakerEncoderConfig
from frontend.packing import pack_shards
from tools.arguments import Parser, positive
from tools.cli import run
from tools.recipe import load_recipe


def main(argv: Sequence[str]) -> None:
    parser = Parser("pack_shards", __doc__)
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="one or more corpora")
    add("--out_dir", required=True, type=Path, help="the folder for the shards and their data.list")
    add(
        "--config", default="flow_base", metavar="FILE|NAME", help="the recipe whose limits apply (flow_base)"
    )
    add("--utts_per_shard", type=positive, default=1000, metavar="N", help="by default 1000")
    add("--embeddings", action="store_true", help="store utt_embedding and spk_embedding from CAM++")
    parser.add_device()
    arguments = parser.parse(argv)
    recipe = load_recipe(arguments.config, arguments.overrides)

    encoder = None
    if arguments.embeddings:  # Fail now, not after an hour of indexing.
        encoder = SpeakerEncoder.load(recipe.speaker_encoder.weights, cache_dir=recipe.data.cache_dir)
        encoder.to(choose_device(arguments.device))
    data = recipe.data.model_copy(update={"trust_durations_above": None})
    corpus = Corpus.load(arguments.data, data, recipe.mel, recipe.text)
    print(corpus.summary())
    embeddings = {}
    if encoder is not None:
        own, mean = (
            SpeakerEncoderConfig(embedding="utterance"),
            SpeakerEncoderConfig(embedding="speaker_mean"),
        )
        for column, config in (("utt_embedding", own), ("spk_embedding", mean)):
            embeddings[column] = SpeakerEmbeddings(corpus, encoder, config, encoder.device)
    listing = pack_shards(corpus, arguments.out_dir, arguments.utts_per_shard, embeddings)
    if corpus.skipped:
        corpus.write_report(arguments.out_dir / "skipped.tsv")
        print(f"The skipped rows are listed in {arguments.out_dir / 'skipped.tsv'}.")
    print(f"Train on it with --train_data {listing}")


if __name__ == "__main__":
    run(main)
