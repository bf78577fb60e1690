"""In the engine's core: no cached block serves any weights but those that computed it.

When the weights change, the engine's own caches are emptied. A KV connector's reset proves little,
so every block's hash is also salted with the weights' digest. `patches.py` says what is wrapped.
"""

import logging
from collections.abc import Callable
from typing import Any

from fastreload.restore.shared import key

logger = logging.getLogger("vllm.fastreload")

#: These keep each block under vLLM's own hash of it, which has the salt.
_SALTED = (
    "MooncakeStoreConnector",
    "OffloadingConnector",
    "SimpleCPUOffloadConnector",
    "UMBPStoreConnector",
)
#: Set on a core: what its workers last said, and the salt. Set on a request: its client's own salt.
_SEEN, _SALT, _CLIENTS = "_fastreload_seen", "_fastreload_salt", "_fastreload_clients_salt"


def connectors(vllm_config: Any) -> dict[str, bool]:
    """Return each connector that keeps computed values, and whether it is known to use the salt."""
    kv_transfer_config, found = vllm_config.kv_transfer_config, {}
    if kv_transfer_config and (name := kv_transfer_config.kv_connector):
        inner = kv_transfer_config.kv_connector_extra_config.get("connectors", ())
        names = [each["kv_connector"] for each in inner] if name == "MultiConnector" else [name]
        found = {name: name in _SALTED for name in names}
    ec_transfer_config = vllm_config.ec_transfer_config
    if ec_transfer_config and (name := ec_transfer_config.ec_connector):
        # It keeps an encoder's outputs by their input alone.
        found[name] = False
    return found


def begin(core: Any, *, has_models: bool = False) -> None:
    """Call it once the core has started.

    The first weights need no salt unless their blocks outlive them. Otherwise a router that
    follows vLLM's KV events can so go on computing the hashes by itself.
    """
    digest, _ = vars(core)[_SEEN] = _ask(core)
    if has_models or connectors(core.model_executor.vllm_config):
        vars(core)[_SALT] = digest


def is_salted(core: Any) -> bool:
    return _SALT in vars(core)


def follow_weights(core: Any, *, keeps_blocks: bool = False) -> None:
    """Call it after anything that may have changed the weights, before the next step.

    It `keeps_blocks` for a switch among checkpoints, each of which finds its own by their salt.
    """
    before, seen = vars(core).get(_SEEN, ("", 0)), _ask(core)
    if seen == before:
        return
    digest, _ = vars(core)[_SEEN] = seen
    if digest != before[0]:
        vars(core)[_SALT] = digest
    try:
        # Requests in flight are put back in the queue, and computed anew.
        if not keeps_blocks:
            core.reset_prefix_cache(reset_running_requests=True, reset_connector=False)
    except RuntimeError as error:
        logger.warning("Old blocks stay in the cache, where no request can find them. %s", error)
    core.reset_encoder_cache()
    for request in core.scheduler.requests.values() if is_salted(core) else ():
        _salt(request, digest)


def add_request(stock: Callable[..., Any], core: Any, request: Any, request_wave: int = 0) -> Any:
    if salt := vars(core).get(_SALT):
        _salt(request, salt)
    return stock(core, request, request_wave)


def _salt(request: Any, salt: str) -> None:
    request.cache_salt = key([salt, vars(request).setdefault(_CLIENTS, request.cache_salt)])
    request.block_hashes.clear()
    request.update_block_hashes()


def _ask(core: Any) -> tuple[str, int]:
    """Return the weights' digest, and a count that also shows a change that was undone."""
    ranks = core.model_executor.collective_rpc("_fastreload_digest")
    digests = [[digest for digest, _ in models] for models in ranks]
    return key(digests), sum(count for models in ranks for _, count in models)
