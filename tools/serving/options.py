"""These are the options of `serve`. Importing this does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..core.options import ModelOptions

#: This variable holds the key that callers must send. A flag would show it to every user of the machine.
KEY_VARIABLE = "LOCKSTEP_API_KEY"


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    model: ModelOptions
    host: str
    #: With 0, the system chooses a free port.
    port: int
    key: str = field(default="", repr=False)
    prompt: Path | None = None
    #: The default `speaker`, the `language` and the other words of a request.
    request: Mapping[str, str | None] = field(default_factory=dict)
    device: str = "auto"
