"""Starts a server that idles or takes turns. Its first turn begins when a worker needs the device.

The server's first process queues on behalf of all its workers, until the owner takes over.
"""

import hashlib
import logging
import multiprocessing
import os
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

from fastreload.checkpoint.files import locate
from fastreload.engine import caches, internals, processes
from fastreload.errors import Error, WakeError
from fastreload.options import LOAD_FORMAT, Options, Restore
from fastreload.reports import Footprint
from fastreload.restore.cache import default_folder
from fastreload.restore.shared import key
from fastreload.turns import devices, tickets
from fastreload.turns.tickets import Link, Ticket
from fastreload.turns.turn import Turn

logger = logging.getLogger("vllm.fastreload")

_POLL_SECONDS = 0.05
_HUB_FORMATS = ("auto", "safetensors", LOAD_FORMAT)

#: The turn in which this process's server starts.
_first_turn: Turn | None = None


def begin(vllm_config: Any, options: Options, *, is_headless: bool) -> None:
    """Call it in each of a server's processes before an engine starts."""
    global _first_turn
    _check(vllm_config, options, is_headless)
    # A wrong path then fails at once, and a download takes no turn.
    for model in (options.models or {}).values():
        locate(model, download_dir=vllm_config.load_config.download_dir, with_settings=True)
    if not options.take_turns:
        return
    if _is_spawned_api_server(vllm_config):
        end_with_parent()
        return
    if not _first_turn:
        _first_turn = _turn_of(vllm_config, options)
        _check_newcomer(_first_turn.folder, _first_turn.ticket)
        _first_turn.say(starting=True)
        _first_turn.step_or_raise(False)
        threading.Thread(
            target=_keep, args=(_first_turn, options), name="fastreload-turn", daemon=True
        ).start()
    # It travels to the workers with the configuration.
    vllm_config.model_config._fastreload_turn = _first_turn.path(Link.EXISTS), _first_turn.ticket


def wait_for_device(worker: Any) -> tuple[Path, Ticket]:
    """Call it before a worker touches its device. Return the queue's folder and the ticket."""
    path, ticket = worker.model_config._fastreload_turn
    _download(worker.vllm_config)
    # Others may have started meanwhile.
    _check_newcomer(path.parent, ticket)
    while not path.with_suffix(Link.HOLDS.value).exists():
        with suppress(FileExistsError, FileNotFoundError):
            path.with_suffix(Link.NEEDS.value).hardlink_to(path)
        time.sleep(_POLL_SECONDS)
    return path.parent, ticket


def take_over(
    vllm_config: Any, options: Options, address: str, footprints: dict[str, Footprint]
) -> Turn:
    """Return the turn for a server's owner. Raise if the server would keep another from waking."""
    turn = _turn_of(vllm_config, options)
    turn.say(footprints=footprints, details={"address": address})
    if options.take_turns:
        _check_newcomer(turn.folder, turn.ticket)
        turn.say(held_since=time.time())
        turn.step(True)
    return turn


def secret(vllm_config: Any) -> str:
    """Return a value that only the processes of this server know."""
    own = multiprocessing.current_process()
    first = (_is_spawned_api_server(vllm_config) and multiprocessing.parent_process()) or own
    # A child inherits its parent's random key. Servers that one launcher starts differ by pid.
    return hashlib.sha256(own.authkey + str(first.pid).encode()).hexdigest()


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


def device_name(index: int, chosen: list[int] | None) -> str:
    """Name one of a server's devices. `chosen` is from `--device-ids`."""
    current_platform, interface = internals.current_platform, internals.interface
    # vLLM's own look-ups follow that flag only in a worker, where it has set this.
    before, interface._assigned_physical_gpu_ids = interface._assigned_physical_gpu_ids, chosen
    try:
        if current_platform.is_cuda():
            # It reads `CUDA_VISIBLE_DEVICES` as NVML does, so it is asked only when it must be.
            ordinal = (
                current_platform.logical_device_id_to_visible_device_id(index) if chosen else index
            )
            if ordinal < len(visible := devices.visible()):
                return visible[ordinal]
        number = current_platform.device_id_to_physical_device_id(index)
    finally:
        interface._assigned_physical_gpu_ids = before
    return f"{current_platform.device_type}-{number}"


def _turn_of(vllm_config: Any, options: Options) -> Turn:
    parallel_config = vllm_config.parallel_config
    count = parallel_config.world_size * parallel_config.data_parallel_size * options.take_turns
    names = [device_name(n, parallel_config.assigned_physical_gpu_ids) for n in range(count)]
    server, model = key(["server", secret(vllm_config)]), vllm_config.model_config.served_model_name
    return Turn(options.cache_dir or default_folder(), server, model, names)


def _download(vllm_config: Any) -> None:
    """Fetch what the load would, since that needs no turn. If it fails, the load says why."""
    speculative_config, load_config = vllm_config.speculative_config, vllm_config.load_config
    is_hub = load_config.load_format in _HUB_FORMATS and not internals.envs.VLLM_USE_MODELSCOPE
    drafter = speculative_config and speculative_config.draft_model_config
    for model_config in filter(None, (vllm_config.model_config, drafter)) if is_hub else ():
        with suppress(Error):
            locate(model_config.model, model_config.revision, load_config.download_dir)


def _keep(turn: Turn, options: Options) -> None:
    """Queue once a worker asks, and keep the turn until the server's owner has taken over."""
    is_needed, told, watchdog = False, "", _Watchdog(options.patience)
    with closing(turn):
        while all(
            entry.ticket.server != turn.ticket.server
            for entry in tickets.read(turn.folder, Link.HOLDS, but=turn.id)
        ):
            is_needed |= turn.path(Link.NEEDS).exists()
            queue = turn.step(is_needed)
            why = queue.problem or (queue.first and f"It is behind {queue.first}.")
            if is_needed and why and why != told:
                logger.info("fastreload: waiting for a turn to start. %s", told := why)
            watchdog.look(is_blocking=queue.is_holding and queue.is_wanted)
            time.sleep(_POLL_SECONDS)


class _Watchdog:
    """Ends a start-up that keeps others from the device, and neither computes nor uses the disk."""

    def __init__(self, patience: float) -> None:
        self._patience, self._since, self._work = patience, time.monotonic(), 0.0

    def look(self, *, is_blocking: bool) -> None:
        now = time.monotonic()
        if is_blocking and now < self._since + self._patience / 2:
            return
        children = psutil.Process().children(recursive=True) if is_blocking else []
        work = processes.cpu_seconds(children) + processes.disk_bytes(children) / 1e6
        # Threads that only wait still take a little time.
        if not is_blocking or abs(work - self._work) > self._patience / 10:
            self._since, self._work = now, work
        elif now >= self._since + self._patience:
            logger.error("fastreload ends the engine, which is stuck in its start-up.")
            processes.kill(children)


def _check_newcomer(folder: Path, own: Ticket) -> None:
    """Raise if a server that has started could not wake once this one sleeps beside it.

    Until this one has measured what it leaves, that is taken to be no more than a context.
    """
    others = tickets.sharing(folder, own.devices, but=own.server)
    known = [
        pair for other in others for pair in other.footprints.items() if pair[0] in own.devices
    ]
    least = {
        device: each | {"asleep": each["context"]}
        for device, each in sorted(known, key=lambda pair: -pair[1]["context"])
    }
    own = own.model_copy(update={"footprints": own.footprints or least})
    for other in others:
        if problem := tickets.shortfall(other, [own, *(t for t in others if t is not other)]):
            raise WakeError(
                f"This server would keep another from waking: {problem}. Stop a server, or restart "
                f"{other.model!r} along with this one, so that it makes its KV cache smaller."
            )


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
        (
            options.has_models and options.start_from,
            "no start_from, whose weights a switch would lose",
        ),
        (
            options.has_models and not all(caches.connectors(vllm_config).values()),
            "a KV connector that tells one checkpoint's blocks from another's, or none",
        ),
        (
            options.has_models and (is_split or is_headless),
            "one server for all engines, and no external or hybrid load balancing",
        ),
        (options.models_dir and not options.models_dir.is_dir(), "a models_dir that exists"),
        (is_foreign, "vLLM's Python HTTP server, and neither its Rust frontend nor gRPC"),
        (
            is_split and (options.take_turns or vllm_config.model_config.is_moe),
            "one server for all data-parallel engines, and no external or hybrid load balancing",
        ),
        (options.take_turns and (is_spread or is_headless), "a server that lies on one host"),
        (options.take_turns and has_ray, "an executor other than Ray, which picks the devices"),
    ):
        if is_wrong:
            keys = ("take_turns", "models", "models_dir", "idle_seconds")
            given = " with ".join(key for key in keys if getattr(options, key))
            raise WakeError(f"{given} needs {need}.")


def _is_spawned_api_server(vllm_config: Any) -> bool:
    number, count = api_servers(vllm_config)
    return count > 1 and number >= 0
