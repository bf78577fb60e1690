"""Hands a load's copies in host memory to the core, which digests each byte as it writes it.

The model's own code still decides every copy, and goes on to the next tensor while other threads
make it. A GPU has no use for this, since it copies in the background and digests at its own speed.
"""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from fastreload import _core
from fastreload.device import memory
from fastreload.restore.storages import Storages

#: How far the model's code may run ahead. Each copy keeps its source, and so its staging.
_AHEAD_BYTES = 64 << 20
_TORCHS_COPY = torch.Tensor.copy_

#: The `Copies` that each thread is loading into. `Tensor.copy_` is ours while there is any.
_LOADING: dict[int, "Copies"] = {}
_PATCHING = threading.Lock()


class Copies:
    """The copies of one write to one model."""

    def __init__(self, storages: Storages, in_place: Collection[int], threads: int) -> None:
        """Only the storages numbered in `in_place` take copies from the core."""
        self.storages, self._ahead = storages, 0
        self._copier = _core.Copier(memory.capsules(storages.data), list(in_place), threads)

    @contextmanager
    def taking(self) -> Iterator[None]:
        """Take over this thread's `Tensor.copy_`. All copies have ended when the block does.

        The block must write no byte twice, read no parameter, and edit nothing that it copies from.
        """
        with _PATCHING:
            _LOADING[threading.get_ident()] = self
            torch.Tensor.copy_ = _copy  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            with _PATCHING:
                del _LOADING[threading.get_ident()]
                if not _LOADING:
                    del torch.Tensor.copy_
            self._copier.wait()

    def digests(self, steady: set[int]) -> torch.Tensor:
        """Return the storages' digests, once the load has ended.

        Processing may change a storage after its copies. So each is read again until that has
        once made no difference, and it is then added to `steady`.
        """
        digests = memory.words(self._copier.digests(list(steady)))
        if untried := set(self._copier.written()) - steady:
            copied = memory.words(self._copier.digests(list(steady | untried)))
            steady |= untried.difference(self.storages.holding(copied != digests))
        return digests

    def start(self, target: torch.Tensor, source: object) -> bool:
        """Return whether the core makes this copy. If not, torch must."""
        if not target.is_cpu:
            return False
        if (
            type(source) is torch.Tensor
            and (source.dtype, source.shape, source.is_cpu) == (target.dtype, target.shape, True)
            and not (source.is_neg() or source.is_conj())
            and self._copier.start(to_dlpack(target), to_dlpack(source))
        ):
            self._ahead += source.nbytes
            if self._ahead > _AHEAD_BYTES:
                self._ahead = 0
                self._copier.wait()
            return True
        self._copier.spoil(target.data_ptr())
        return False


def _copy(target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    copies = _LOADING.get(threading.get_ident())
    if copies and copies.start(target, args[0] if args else None):
        return target
    return _TORCHS_COPY(target, *args, **kwargs)
