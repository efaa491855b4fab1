"""Pack a corpus in any format into Parquet shards with a data.list, as CosyVoice lays them out."""

import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import import_torch, run
from lockstep.tools.core.arguments import Parser, positive
from lockstep.tools.preparation.options import PackOptions


def parse(argv: Sequence[str]) -> PackOptions:
    parser = Parser("pack_shards", __doc__)
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="one or more corpora")
    add("--out_dir", required=True, type=Path, help="the folder for the shards and their data.list")
    add("--config", metavar="FILE|NAME", help="the recipe whose limits apply (flow_base)")
    add("--utts_per_shard", type=positive, default=1000, metavar="N", help="by default 1000")
    add("--embeddings", action="store_true", help="store utt_embedding and spk_embedding from CAM++")
    parser.add_device()
    args = parser.parse(argv)
    return PackOptions(
        data=args.data,
        out_dir=args.out_dir,
        config=args.config,
        overrides=args.overrides,
        utts_per_shard=args.utts_per_shard,
        embeddings=args.embeddings,
        device=args.device,
    )


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    import_torch()
    from lockstep.tools.preparation.packing import pack

    pack(options)


if __name__ == "__main__":
    run(main)
