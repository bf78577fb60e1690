"""Memory for weights that can sleep: it is given back, and its addresses are kept."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext

import torch

from gpu import driver

Forward = Callable[[], torch.Tensor]


def _host_pages(nbytes: int) -> tuple[mmap.mmap, torch.Tensor]:
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    return pages, torch.frombuffer(pages, dtype=torch.uint8)


class Pool(ABC):
    device: torch.device
    name: str

    @abstractmethod
    def allocate(self, nbytes: int) -> torch.Tensor: ...

    @abstractmethod
    def unmap(self) -> None: ...

    @abstractmethod
    def map(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Frees everything. No tensor from `allocate` may be used afterwards."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def pinned(self, nbytes: int) -> AbstractContextManager[torch.Tensor]:
        """Host memory that the device copies to and from at its best speed."""

    @abstractmethod
    def capture(self, forward: Forward) -> Forward:
        """`forward`, bound to the addresses that its tensors have now."""


class CudaPool(Pool):
    """As vLLM's sleep mode: one reserved range for each allocation."""

    def __init__(self, device: torch.device) -> None:
        # The driver's calls need the context that this makes current.
        self.device = torch.zeros(1, device=device).device
        torch.cuda.set_device(self.device)
        self.name = torch.cuda.get_device_name(self.device)
        self._ranges: list[driver.Range] = []
        self._is_mapped = True

    def allocate(self, nbytes: int) -> torch.Tensor:
        reserved = driver.Range(self.device.index, nbytes)
        reserved.map()
        self._ranges.append(reserved)
        return torch.as_tensor(reserved, device=self.device)

    def unmap(self) -> None:
        self.synchronize()
        self._is_mapped = False
        for reserved in self._ranges:
            reserved.unmap()

    def map(self) -> None:
        for reserved in self._ranges:
            reserved.map()
        self._is_mapped = True

    def close(self) -> None:
        if self._is_mapped:
            self.unmap()
        while self._ranges:
            self._ranges.pop().free()
        torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    @contextmanager
    def pinned(self, nbytes: int) -> Iterator[torch.Tensor]:
        # Not torch's own, which it rounds up to a power of two and never gives back.
        pages, data = _host_pages(nbytes)
        pages.madvise(mmap.MADV_HUGEPAGE)
        driver.register(data.data_ptr(), nbytes)
        try:
            yield data
        finally:
            self.synchronize()
            driver.unregister(data.data_ptr())

    def capture(self, forward: Forward) -> Forward:
        forward()  # Kernels are loaded on first use, which a capture does not allow.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = forward()

        def replay() -> torch.Tensor:
            output.zero_()
            graph.replay()
            return output.clone()

        return replay


class HostPool(Pool):
    """Stands in for a GPU, so that everything else can be tried without one."""

    device, name = torch.device("cpu"), "CPU (no GPU figure)"

    def __init__(self) -> None:
        self._pages: list[mmap.mmap] = []

    def allocate(self, nbytes: int) -> torch.Tensor:
        pages, data = _host_pages(nbytes)
        self._pages.append(pages)
        return data

    def unmap(self) -> None:
        for pages in self._pages:
            pages.madvise(mmap.MADV_DONTNEED)

    def map(self) -> None:
        """Pages come back as they are touched."""

    def close(self) -> None:
        self.unmap()
        self._pages.clear()

    def synchronize(self) -> None:
        """Nothing runs in the background."""

    def pinned(self, nbytes: int) -> AbstractContextManager[torch.Tensor]:
        return nullcontext(_host_pages(nbytes)[1])

    def capture(self, forward: Forward) -> Forward:
        return forward


def open_pool(device: torch.device) -> AbstractContextManager[Pool]:
    return closing(CudaPool(device) if device.type == "cuda" else HostPool())
