"""What a call on each of vLLM's HTTP routes does to a server."""

import json
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError
from starlette.datastructures import Headers, QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message, Scope

from fastreload.options import Options


class Effect(Enum):
    """What a call needs of the server, or does to it. All but the first are an operator's."""

    INFERENCE = "inference"
    SLEEP = "sleep"
    WAKE = "wake"
    #: It needs the weights, or may pause the engine.
    CONTROL = "control"
    #: It changes something that a sleeper can change too.
    SETTING = "setting"


_READING_METHODS = ("GET", "HEAD", "OPTIONS")
#: These neither run the model nor change anything but the caller's own requests.
_HARMLESS = {"/ping", "/is_scaling_elastic_ep", "/inference/v1/abort_requests"}
#: These need a model's tokenizer or its template, and none of its weights.
_TEXT_ENDS = ("/tokenize", "/detokenize", "/render", "/derender", "/count_tokens")
_SETTINGS = {
    *("/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache", "/update_weight_version"),
    *("/start_profile", "/stop_profile", "/v1/unload_lora_adapter", "/v1/fault_tolerance/apply"),
    *("/abort_requests", "/scale_elastic_ep"),
}
_CONTROLS = {
    *("/pause", "/resume", "/collective_rpc", "/release_kv_cache_memory", "/weight_checker"),
    *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine", "/update_weights"),
    *("/start_weight_update", "/start_draft_weight_update", "/finish_weight_update"),
    *("/checkpoint/prepare", "/checkpoint/restore", "/v1/load_lora_adapter", "/adapters"),
}
#: These can write weights that no checkpoint holds.
_WRITES = {"/collective_rpc", "/weight_checker", "/update_weights", "/finish_weight_update"}
_WRITES |= {"/start_weight_update", "/start_draft_weight_update"}
#: These change no weights, and need none. The last is the CPU platform's, for benchmarks.
_QUERIES = ("fastreload_status", "fastreload_prefetch", "make_resident")
#: These move memory behind the back of the scheduler, and of the queue for the device.
_BYPASSES = ("sleep", "wake_up", "discard", "_fastreload_wake")


class _Sleep(BaseModel):
    """What vLLM's `/sleep` accepts."""

    level: int = Field(default=1, ge=0, le=2)
    mode: Literal["abort", "wait", "keep"] = "abort"
    reset_connector: bool = True


def effect_of(method: str | None, path: str) -> Effect | None:
    """Return `None` for a call that anybody may make at any time. A WebSocket has no method.

    A route that is not known counts as inference, so that it never meets a sleeping engine.
    """
    if method in _READING_METHODS or path.startswith("/metrics"):
        return None
    if path in _SETTINGS or path.startswith("/adapters/"):
        return Effect.SETTING
    if path in _HARMLESS or path.endswith(("/cancel", *_TEXT_ENDS)):
        return None
    if path in ("/sleep", "/wake_up"):
        return Effect.SLEEP if path == "/sleep" else Effect.WAKE
    return Effect.CONTROL if path in _CONTROLS else Effect.INFERENCE


def is_text(method: str | None, path: str) -> bool:
    """Whether the call names a model, and only turns its text into tokens or back."""
    return method == "POST" and path.endswith(_TEXT_ENDS)


def mode_of(path: str, query: bytes) -> str:
    """Say what an operator's call does with requests in flight, as vLLM's `/sleep` names it."""
    return QueryParams(query).get("mode", "abort") if path == "/sleep" else "wait"


async def model_in(scope: Scope, body: bytes) -> str | None:
    """Return the model that a request names, in its JSON, its form or a WebSocket's address."""
    found: object = None
    with suppress(ValueError, LookupError, TypeError, RecursionError, HTTPException):
        if scope["type"] == "websocket":
            found = QueryParams(scope["query_string"])["model"]
        elif "form" in Headers(scope=scope).get("content-type", ""):
            async with Request(scope, partial(_whole, body)).form() as form:
                found = form["model"]
        else:
            found = json.loads(body)["model"]
    return found if isinstance(found, str) and found else None


def checks_model(route: Any) -> bool:
    """Whether the route answers an unknown model with 404. That of another plugin may not."""
    is_vllms = hasattr(route, "methods") and route.endpoint.__module__.startswith("vllm.")
    return is_vllms and route.path != "/invocations"


def is_malformed(route: Any, scope: Scope, body: bytes) -> bool:
    """Whether FastAPI will refuse the request's JSON before the route sees it."""
    field = getattr(route, "body_field", None)
    if not (field and "application/json" in Headers(scope=scope).get("content-type", "")):
        return False
    try:
        return bool(field.validate(json.loads(body))[1])
    except Exception:  # vLLM's own validators raise many kinds, and would again.
        return True


def objection(path: str, query: bytes, body: bytes, options: Options) -> str | None:
    """Say why an operator's call is to be refused, before it has changed anything."""
    if path == "/checkpoint/prepare" and options.take_turns:
        return (
            "A prepared engine keeps its weights on the GPU and cannot sleep, so it takes no turns."
        )
    if options.has_models and path in _WRITES and not is_query(path, body):
        return "A server with many checkpoints takes no other weights, which a switch would lose."
    if _worker_method(path, body) in _BYPASSES:
        return "The engine would not know of that worker call; use /sleep and /wake_up instead."
    if path == "/sleep":
        try:
            _Sleep.model_validate(dict(QueryParams(query)))
        except ValidationError as error:
            first = error.errors()[0]
            return f"{first['loc'][0]}: {first['msg']}."
    return None


def is_query(path: str, body: bytes) -> bool:
    """Whether the call is for a worker method that a sleeper can answer."""
    return _worker_method(path, body) in _QUERIES


async def _whole(body: bytes) -> Message:
    return {"type": "http.request", "body": body}


def _worker_method(path: str, body: bytes) -> object:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return json.loads(body)["method"] if path == "/collective_rpc" else None
    return None
