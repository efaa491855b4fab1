"""Serve a voice through OpenAI's speech API.

--speaker or --prompt is the voice that OpenAI's names, such as alloy, stand for.
Callers must send the key in LOCKSTEP_API_KEY, if that is set. Any host but loopback needs one.
"""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import import_torch, run
from lockstep.tools.core.arguments import Parser
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.flags import add_voice, voice_options
from lockstep.tools.serving.options import KEY_VARIABLE, ServeOptions
from lockstep.tools.serving.port import reserve


def parse(argv: Sequence[str]) -> ServeOptions:
    parser = Parser("serve", __doc__)
    parser.add_argument("--host", default="127.0.0.1", help="by default 127.0.0.1, for this machine alone")
    parser.add_argument("--port", type=int, default=8000, help="by default 8000; 0 takes a free one")
    add_voice(parser)
    args = parser.parse(argv)
    if not 0 <= args.port <= 65535:
        parser.error("--port must be from 0 to 65535")
    model, request = voice_options(parser, args)
    return ServeOptions(
        model=model,
        host=args.host,
        port=args.port,
        key=os.environ.get(KEY_VARIABLE, "").strip(),
        prompt=args.prompt,
        request=request,
        device=args.device,
    )


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    if missing := [name for name in ("fastapi", "uvicorn") if find_spec(name) is None]:
        raise UsageError(f"serve needs the extra `serve`: pip install {' '.join(missing)}")
    with reserve(options) as port:
        # The first process of a container would otherwise ignore this signal.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        model = options.model.pretrained or options.model.checkpoints[0]
        logging.getLogger("lockstep.tools").info("Loading PyTorch and %s.", model)
        import_torch()
        from lockstep.tools.serving.command import serving

        with serving(options, port) as worker:
            worker.run()


if __name__ == "__main__":
    run(main)
