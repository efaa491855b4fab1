"""Pack a corpus in any format into Parquet shards with a data.list, as CosyVoice lays them out."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import run
from lockstep.tools.core.arguments import Parser, positive


def parse(argv: Sequence[str]) -> Any:
    parser = Parser("pack_shards", __doc__)
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="one or more corpora")
    add("--out_dir", required=True, type=Path, help="the folder for the shards and their data.list")
    add("--config", metavar="FILE|NAME", help="the recipe whose limits apply (flow_base)")
    add("--utts_per_shard", type=positive, default=1000, metavar="N", help="by default 1000")
    add("--embeddings", action="store_true", help="store utt_embedding and spk_embedding from CAM++")
    parser.add_device()
    return parser.parse(argv)


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    from lockstep.tools.preparation.packing import pack

    pack(args)


if __name__ == "__main__":
    run(main)
