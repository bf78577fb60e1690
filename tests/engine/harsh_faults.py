"""Fails one call of the sleep backend, which lies under vLLM's worker and every wrapper of it."""

from contextlib import suppress
from unittest import mock

import torch

#: The backend's method for each of the worker's.
_METHODS = {"sleep": "suspend", "wake_up": "resume", "discard": "discard"}
_MOMENTS = ("before", "midway", "after")


def arm(backend, call, when, tag=None):
    if call not in _METHODS or when not in _MOMENTS:
        raise ValueError(f"Use one of {list(_METHODS)}, and one of {_MOMENTS}.")
    name, is_wake = _METHODS[call], call == "wake_up"
    stock = getattr(type(backend), name).__get__(backend)

    def failing(argument=None if is_wake else ()):
        tags = None if call == "sleep" else argument
        if tag is not None and tags is not None and tag not in tags:
            return stock(argument)
        delattr(backend, name)
        allocator = backend.allocator
        due = [segment for segment in allocator.segments(tags) if segment.is_mapped != is_wake]
        # With a tag, what comes before that tag is done, as in a wake that fails on reaching it.
        own = [segment for segment in allocator.segments(tag and [tag]) if segment in due]
        first = due.index(own[0]) if own else len(due)
        done = first + {"before": 0, "midway": (len(own) + 1) // 2, "after": len(own)}[when]
        with _only(allocator, "remap" if is_wake else "unmap", due[:done]):
            stock(argument)
        kind = torch.OutOfMemoryError if is_wake else RuntimeError
        raise kind(f"The device ran out of memory: {call} was made to fail ({when}).")

    setattr(backend, name, failing)


def disarm(backend):
    for name in _METHODS.values():
        with suppress(AttributeError):
            delattr(backend, name)


def _only(allocator, method, segments):
    """Within it, the allocator's method skips every other segment."""
    stock = getattr(allocator, method)

    def partial(segment, **kwargs):
        if segment in segments:
            stock(segment, **kwargs)

    return mock.patch.object(allocator, method, partial)
