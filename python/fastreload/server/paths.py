"""Tells from its path what an HTTP call means for a server that may be asleep."""

import json
from contextlib import suppress
from urllib.parse import parse_qsl

from fastreload.server.visits import Visit

PREFIX = "/v1/fastreload"

#: These never reach the weights. Any other POST is inference, so that a new route is covered.
_HARMLESS = {
    *("/ping", "/tokenize", "/detokenize", "/is_scaling_elastic_ep"),
    *("/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache", "/update_weight_version"),
    *("/start_profile", "/stop_profile", "/v1/unload_lora_adapter", "/v1/fault_tolerance/apply"),
}
_HARMLESS_ENDS = ("/render", "/derender", "/count_tokens", "/cancel", "/abort_requests")
_CONTROLS = {
    *("/pause", "/resume", "/collective_rpc", "/release_kv_cache_memory", "/weight_checker"),
    *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine", "/update_weights"),
    *("/start_weight_update", "/start_draft_weight_update", "/finish_weight_update"),
    *("/checkpoint/prepare", "/checkpoint/restore"),
}
_QUERIES = ("fastreload_status", "fastreload_prefetch")


def visit_of(path: str, query: bytes) -> Visit | None:
    """Take the path of a POST or a WebSocket, and return `None` if the keeper need not know."""
    if path in _HARMLESS or path.endswith(_HARMLESS_ENDS) or path.startswith((PREFIX, "/metrics")):
        return None
    if path == "/sleep":
        given = dict(parse_qsl(query.decode(errors="replace"), keep_blank_values=True))
        # A call that vLLM will reject must abort nothing on its way there.
        is_plain = given.get("level", "1") in ("0", "1", "2")
        aborts = is_plain and given.get("mode", "abort") == "abort"
        return Visit.ABORT_AND_SLEEP if aborts else Visit.SLEEP
    if path == "/wake_up":
        return Visit.WAKE
    return Visit.CONTROL if path in _CONTROLS else Visit.REQUEST


def is_query(path: str, body: bytes) -> bool:
    """Whether it calls a worker method that a sleeper can answer."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return path == "/collective_rpc" and json.loads(body)["method"] in _QUERIES
    return False
