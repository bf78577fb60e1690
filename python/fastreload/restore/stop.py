"""Lets one thread call off the slow work of another."""

from collections.abc import Callable
from threading import Event

#: Slow work calls it every few milliseconds, and ends with whatever it raises.
Poll = Callable[[], None]


class Stopped(Exception):
    """The work was called off. It has left no file behind, and may be started again."""


def never() -> None:
    """The poll of work that nobody calls off."""


def poll_of(stop: Event | None) -> Poll:
    def poll() -> None:
        if stop and stop.is_set():
            raise Stopped

    return poll
