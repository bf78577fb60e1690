"""A turn for a program that is no server, such as a training job."""

import os
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fastreload import cpu
from fastreload.errors import Error
from fastreload.restore.cache import chosen_folder
from fastreload.turns import devices as gpus
from fastreload.turns import tickets
from fastreload.turns.tickets import EVERY_DEVICE, Link
from fastreload.turns.turn import Turn, wait_for

#: Lists the turns that a process, and whatever it starts, is inside of, each with its thread.
_INHERITED = "_FASTRELOAD_TURN"
_LISTING = threading.Lock()


@contextmanager
def turn(
    devices: Iterable[int | str] | None = None,
    *,
    name: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Iterator[None]:
    """Wait until the servers that take turns have freed the GPUs, and keep them off in the block.

    `devices` are CUDA's indices or UUIDs, and by default all that are visible. Free the GPU's
    memory before the block ends. An interruption of the wait gives up the place in the queue.
    """
    with holding(devices, name or Path(sys.argv[0]).name or "python", cache_dir):
        yield


@contextmanager
def holding(
    devices: Iterable[int | str] | None, name: str, cache_dir: str | os.PathLike[str] | None
) -> Iterator[list[int]]:
    """Do as `turn`, and yield the descriptors that keep the turn for as long as one is open."""
    own = Turn(chosen_folder(cache_dir), uuid.uuid4().hex, name[:200], _named(devices))
    own.say(is_job=True)
    if _is_inside_another(own):
        yield []
        return
    has_ended = threading.Event()

    def keep() -> None:
        while not has_ended.wait(0.1):
            own.step(True)

    with closing(own):
        wait_for(own)
        assert own.file
        keeper = threading.Thread(target=keep, name="fastreload-turn", daemon=True)
        keeper.start()
        entry = f" {own.ticket.server}:{threading.get_ident()}"
        try:
            with _LISTING:
                os.environ[_INHERITED] = os.environ.get(_INHERITED, "") + entry
            yield [own.file.fileno()]
        finally:
            with _LISTING:
                os.environ[_INHERITED] = os.environ.get(_INHERITED, "").replace(entry, "")
            has_ended.set()
            keeper.join()


def _is_inside_another(own: Turn) -> bool:
    """Whether this process already has the devices. To queue for them would be to wait for good."""
    threads = dict(each.split(":") for each in os.environ.get(_INHERITED, "").split())
    holders = (entry.ticket for entry in tickets.read(own.folder, Link.HOLDS))
    # Another thread could outlast the block, so it waits for a turn of its own.
    outer = [
        ticket
        for ticket in holders
        if (thread := threads.get(ticket.server))
        and (ticket.pid != os.getpid() or thread == str(threading.get_ident()))
    ]
    if outer and not any(
        t.devices == EVERY_DEVICE or own.ticket.devices <= t.devices for t in outer
    ):
        raise Error(f"{outer[0].model!r} has a turn on other devices; take one turn for all.")
    return bool(outer)


def _named(devices: Iterable[int | str] | None) -> frozenset[str]:
    is_cpu = cpu.is_asked_for()
    visible = [] if is_cpu else gpus.visible()
    if devices is None:
        return frozenset(visible) or EVERY_DEVICE
    known = dict(enumerate(visible or (f"cpu-{n}" for n in range(64 * is_cpu))))
    names = {str(key): name for index, name in known.items() for key in (index, name)}
    given = [str(each).strip() for each in devices]
    if not given or not names.keys() >= set(given):
        raise Error(
            f"The devices {given} are not among the {len(visible)} that CUDA shows this process; "
            "give their indices or UUIDs, or leave them out to take all."
        )
    return frozenset(names[each] for each in given)
