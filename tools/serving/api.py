"""These are the routes of OpenAI's speech API, and the checks that need no model."""

import logging
import os
import secrets
import time
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..core.errors import UsageError
from .answer import Answer, Refusal
from .encoding import FORMATS
from .options import KEY_VARIABLE
from .port import is_loopback
from .voices import DEFAULT, Voices
from .worker import Call, Worker

log = logging.getLogger("lockstep.tools")

MAX_CHARACTERS = 4096  # This is OpenAI's limit.
MAX_BODY_BYTES = 128 * 1024  # The longest input and instructions fit, even as JSON's escapes.
#: These replace those of pydantic's messages that would not tell a caller what to do.
_REASONS = {"extra_forbidden": "There is no such field", "string_pattern_mismatch": "The text is empty"}


class SpeechBody(BaseModel):
    """These are OpenAI's fields, and `seed`. Any other is refused, since it would have no effect."""

    model_config = ConfigDict(extra="forbid")

    input: Annotated[str, Field(max_length=MAX_CHARACTERS, pattern=r"\S")]
    #: The server has one model, which answers to any name.
    model: str | None = None
    voice: str | None = None
    instructions: Annotated[str, Field(max_length=MAX_CHARACTERS)] | None = None
    response_format: str | None = None
    speed: Annotated[float, Field(ge=0.25, le=4)] | None = None
    stream_format: Literal["audio"] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None

    @field_validator("voice", mode="before")
    @classmethod
    def _name_of(cls, voice: object) -> object:
        return voice["id"] if isinstance(voice, dict) and voice.keys() == {"id"} else voice


def create_app(voices: Voices, worker: Worker, key: str) -> FastAPI:
    async def admit(request: Request) -> None:
        _check_caller(request, key)

    app = FastAPI(openapi_url=None, dependencies=[Depends(admit)], exception_handlers={HTTPException: _error})
    created, calls = int(time.time()), set[Call]()

    @app.get("/v1/models")
    async def models() -> Response:
        model = {"id": "lockstep", "object": "model", "created": created, "owned_by": "lockstep"}
        return JSONResponse({"object": "list", "data": [model | {"voices": voices.names}]})

    @app.post("/v1/audio/speech")
    async def speech(request: Request) -> Response:
        body = await _read(request)
        if (format := body.response_format or "mp3") not in FORMATS:
            raise Refusal(400, f"response_format must be one of {', '.join(FORMATS)}.", "response_format")
        try:
            write = voices.named(body.voice or DEFAULT)
        except UsageError as error:
            raise Refusal(400, str(error), "voice") from None
        return Answer(worker, calls, partial(write, body.input, **_keywords(body, voices)), format)

    return app


def _check_caller(request: Request, key: str) -> None:
    """Without a key, refuse web pages: any can post to loopback, or point its own name at it."""
    if key:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.strip().encode("latin-1"), os.fsencode(key))
        if not (is_right and scheme.lower() == "bearer"):
            message = "The key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise Refusal(401, message, code="invalid_api_key")
        return
    with suppress(ValueError):
        host = urlsplit(f"//{request.headers.get('host', 'localhost')}").hostname
        if "origin" not in request.headers and is_loopback(host):
            return
    message = "Without a key, the server answers no web page, and no name but localhost"
    raise Refusal(403, f"{message}. Start it with {KEY_VARIABLE} set.")


async def _read(request: Request) -> SpeechBody:
    content, stated = bytearray(), int(request.headers.get("content-length", 0))
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            content += chunk
            if max(len(content), stated) > MAX_BODY_BYTES:
                raise Refusal(413, f"The body has more than {MAX_BODY_BYTES:,} bytes. Split the text.")
    try:
        return SpeechBody.model_validate_json(content)
    except ValidationError as error:
        fault = error.errors()[0]
        param = f"{fault['loc'][0]!s:.80}" if fault["loc"] else None
        reason = _REASONS.get(fault["type"], fault["msg"])
        raise Refusal(400, f"{param or 'The body'}: {reason}.", param) from None


def _keywords(body: SpeechBody, voices: Voices) -> dict[str, object]:
    """Return what the body sets for `ScriptWriter.write`. Apps send a speed of 1 whatever the model."""
    keywords: dict[str, object] = {"seed": body.seed}
    if body.speed is not None and body.speed != 1:
        keywords["speed"] = body.speed * voices.family.recipe.synthesis.speed
    if body.instructions and body.instructions.strip():
        keywords["instruct"] = body.instructions
    for keyword, param in (("speed", "speed"), ("instruct", "instructions")):
        if keyword in keywords and keyword not in voices.family.request_keys:
            raise Refusal(400, f"This model takes no {param}. Leave that out.", param)
    return keywords


async def _error(request: Request, error: HTTPException) -> Response:
    status = error.status_code
    routes = "Use POST /v1/audio/speech or GET /v1/models."
    refusal = error if isinstance(error, Refusal) else Refusal(status, f"{error.detail}. {routes}")
    log.warning("Answered %d: %r", status, refusal.detail)  # Many apps show their users no message.
    kind = "server_error" if status >= 500 else "invalid_request_error"
    fields = {"message": refusal.detail, "type": kind, "param": refusal.param, "code": refusal.code}
    return JSONResponse({"error": fields}, status, error.headers)
