"""Starts a server that idles or takes turns: its first turn, and the room it keeps for others."""

import hashlib
import logging
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fastreload import turns
from fastreload.engine import internals
from fastreload.errors import WakeError
from fastreload.options import Options, Restore
from fastreload.restore.cache import default_folder

logger = logging.getLogger("vllm.fastreload")

#: A sleeper keeps its CUDA context, graphs and communicators. That is taken to be this share of
#: the device, within these bounds.
_RESIDUE_SHARE, _LEAST_RESIDUE, _MOST_RESIDUE = 1 / 16, 3 << 29, 7 << 30
#: Room is kept for at least so many servers that start later, and never for more than this share.
_LEAST_NEWCOMERS, _MOST_ROOM = 2, 1 / 2

#: Its ticket counts only for as long as it is kept here.
_first_turn: turns.Turn | None = None


def begin(vllm_config: Any, options: Options, *, is_headless: bool) -> None:
    """Call it in each of a server's processes before an engine starts. It waits for the turn."""
    global _first_turn
    _check(vllm_config, options, is_headless)
    if not options.take_turns:
        return
    if _is_spawned_api_server(vllm_config):
        end_with_parent()
        return
    turn = _first_turn = _first_turn or _turn_of(vllm_config, options)
    turn.join(is_starting=True)
    if ahead := next(turn.ahead(), None):
        logger.info("fastreload: waiting for a turn to start, behind %r.", ahead.model)
    while any(turn.ahead()):
        time.sleep(0.05)
        turn.join(is_starting=True)


def first_turn(vllm_config: Any, options: Options) -> turns.Turn:
    """Return the turn in which the server has started, for its keeper to carry on."""
    if _first_turn:
        return _first_turn
    turn = _turn_of(vllm_config, options)
    turn.adopt()
    return turn


def _turn_of(vllm_config: Any, options: Options) -> turns.Turn:
    parallel_config = vllm_config.parallel_config
    count = parallel_config.world_size * parallel_config.data_parallel_size
    devices = [
        _device_name(index, parallel_config.assigned_physical_gpu_ids) for index in range(count)
    ]
    model = vllm_config.model_config.served_model_name
    return turns.Turn(_cache_dir(options), server_id(vllm_config), model, devices)


def server_id(vllm_config: Any) -> str:
    """Return a name that only the processes of this server share."""
    own = multiprocessing.current_process()
    first = (_is_spawned_api_server(vllm_config) and multiprocessing.parent_process()) or own
    # A child inherits its parent's random key. Servers that one launcher starts differ by pid.
    return hashlib.sha256(own.authkey + str(first.pid).encode()).hexdigest()[:32]


def api_servers(vllm_config: Any) -> tuple[int, int]:
    """Return this API server's number, and how many there are."""
    parallel_config = vllm_config.parallel_config
    return parallel_config._api_process_rank, parallel_config._api_process_count


def end_with_parent() -> None:
    """vLLM's processes outlive a server that is killed, and would keep its devices for good."""
    if not (parent := multiprocessing.parent_process()):
        return

    def watch() -> None:
        parent.join()
        logger.error("fastreload: the server has gone, so this process ends to free its turn.")
        os._exit(1)

    threading.Thread(target=watch, name="fastreload-parent", daemon=True).start()


@contextmanager
def among_sleepers(worker: Any) -> Iterator[None]:
    """Wrap `init_device`, which refuses a device where sleepers hold part of vLLM's budget."""
    cache_config = worker.cache_config
    given, share = cache_config.gpu_memory_utilization, cache_config.resolved_gpu_memory_utilization
    cache_config.gpu_memory_utilization = sys.float_info.epsilon
    try:
        yield
    finally:
        cache_config.gpu_memory_utilization = given
    if init_snapshot := getattr(worker, "init_snapshot", None):
        worker.requested_memory = int(init_snapshot.total_memory * share)


def keep_room(worker: Any, options: Options) -> None:
    """Lower the budget from which vLLM sizes the KV cache, so that a wake will still fit.

    What earlier servers have left is already missing from the free memory.
    """
    if not (init_snapshot := getattr(worker, "init_snapshot", None)):
        return
    device = _device_name(worker.local_rank, worker.parallel_config.assigned_physical_gpu_ids)
    # This server's own ticket stands for one more that nobody has started yet.
    newcomers = max(turns.starting_on(_cache_dir(options), device), _LEAST_NEWCOMERS)
    room = room_for(newcomers, init_snapshot.total_memory)
    worker.requested_memory = min(worker.requested_memory, init_snapshot.free_memory - room)
    text = "fastreload keeps %.2f GiB of the device for what %d later servers leave there asleep."
    logger.info(text, room / 2**30, newcomers)


def room_for(newcomers: int, device_bytes: int) -> int:
    each = min(max(device_bytes * _RESIDUE_SHARE, _LEAST_RESIDUE), _MOST_RESIDUE)
    return int(min(newcomers * each, device_bytes * _MOST_ROOM))


def _check(vllm_config: Any, options: Options, is_headless: bool) -> None:
    parallel_config = vllm_config.parallel_config
    is_split = parallel_config.data_parallel_external_lb or parallel_config.data_parallel_hybrid_lb
    is_spread = parallel_config.nnodes > 1 or parallel_config.data_parallel_size_local not in (
        None,
        parallel_config.data_parallel_size,
    )
    has_ray = "ray" in (
        parallel_config.distributed_executor_backend,
        parallel_config.data_parallel_backend,
    )
    is_foreign = internals.envs.VLLM_USE_RUST_FRONTEND or internals.is_imported("serve_grpc")
    for is_wrong, need in (
        (not vllm_config.model_config.enable_sleep_mode, "--enable-sleep-mode"),
        (options.restore is not Restore.ALL, 'restore="all", so that no sleep loses an update'),
        (is_foreign, "vLLM's Python HTTP server, and neither its Rust frontend nor gRPC"),
        (
            is_split and (options.take_turns or vllm_config.model_config.is_moe),
            "one server for all data-parallel engines, and no external or hybrid load balancing",
        ),
        (options.take_turns and (is_spread or is_headless), "a server that lies on one host"),
        (options.take_turns and has_ray, "an executor other than Ray, which picks the devices"),
    ):
        if is_wrong:
            raise WakeError(
                f"{'take_turns' if options.take_turns else 'idle_seconds'} needs {need}."
            )


def _is_spawned_api_server(vllm_config: Any) -> bool:
    number, count = api_servers(vllm_config)
    return count > 1 and number >= 0


def _cache_dir(options: Options) -> Path:
    return options.cache_dir or default_folder()


def _device_name(index: int, chosen: list[int] | None) -> str:
    """Name a server's device, by its UUID if it has one. `chosen` is from `--device-ids`."""
    current_platform, interface = internals.current_platform, internals.interface
    # vLLM's own look-ups follow that flag only in a worker, where it has set this.
    before, interface._assigned_physical_gpu_ids = interface._assigned_physical_gpu_ids, chosen
    try:
        with suppress(NotImplementedError):
            if name := current_platform.get_device_uuid(index):
                return str(name)
        number = current_platform.device_id_to_physical_device_id(index)
    finally:
        interface._assigned_physical_gpu_ids = before
    return f"{current_platform.device_type}-{number}"
