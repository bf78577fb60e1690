"""The memory behind a model's tensors, seen as storages cut into chunks."""

from collections.abc import Collection, Iterable
from itertools import accumulate

import torch

from fastreload._core import CHUNK


def address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    # Not an inference tensor, which nobody could write to outside that mode.
    with torch.inference_mode(False):
        flat = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        return flat.set_(tensor.untyped_storage())


class Storages:
    """Each storage once, however many tensors are tied to it or are views of it."""

    def __init__(
        self, tensors: Iterable[tuple[str, torch.Tensor]], without: Collection[int] = ()
    ) -> None:
        """Leaves out the storages at the addresses in `without`."""
        #: Each storage as flat bytes, and the names of the tensors in it.
        self.data: list[torch.Tensor] = []
        self.names: list[list[str]] = []
        #: The storage at each address.
        self.numbers: dict[int, int] = {}
        for name, tensor in tensors:
            if tensor.is_meta or not tensor.numel() or address(tensor) in without:
                continue
            number = self.numbers.setdefault(address(tensor), len(self.data))
            if number == len(self.data):
                self.data.append(_flat(tensor))
                self.names.append([])
            elif tensor.untyped_storage().nbytes() > self.data[number].nbytes:
                # An alias made from a pointer has a storage of its own, which may be shorter.
                self.data[number] = _flat(tensor)
            self.names[number].append(name)
        self.sizes = [data.nbytes for data in self.data]
        counts = [-(-size // CHUNK) for size in self.sizes]
        #: Each storage's first chunk, and each chunk's storage.
        self.first_chunks = [0, *accumulate(counts)]
        self._owners = torch.repeat_interleave(
            torch.tensor(counts, dtype=torch.int64, device="cpu")
        )

    def are_of(self, tensors: Iterable[tuple[str, torch.Tensor]], without: Collection[int]) -> bool:
        """Whether the same arguments would give the same storages now."""
        sizes: dict[int, int] = {}
        for _, tensor in tensors:
            if not tensor.is_meta and tensor.numel():
                storage = tensor.untyped_storage()
                if (at := storage.data_ptr()) not in without:
                    sizes[at] = max(sizes.get(at, 0), storage.nbytes())
        return list(sizes.items()) == list(zip(self.numbers, self.sizes, strict=True))

    def fit(self, digests: torch.Tensor) -> bool:
        """Whether there is one digest for each chunk."""
        return len(digests) == self.first_chunks[-1]

    def holding(self, chunks: torch.Tensor) -> list[int]:
        """The storages with a chunk that is true in `chunks`."""
        return [int(number) for number in self._owners[chunks].unique()]

    def chunks_of(self, storages: Collection[int]) -> torch.Tensor:
        wanted = torch.tensor(list(storages), dtype=torch.int64, device="cpu")
        return torch.isin(self._owners, wanted)

    def nbytes_of(self, chunks: torch.Tensor) -> int:
        """Count the bytes of the chunks that are true in `chunks`."""
        marks, ends = chunks.tolist(), zip(self.first_chunks[1:], self.sizes, strict=True)
        return sum(marks) * CHUNK - sum(-size % CHUNK for end, size in ends if marks[end - 1])

    def names_in(self, storages: Iterable[int]) -> list[str]:
        return [name for number in storages for name in self.names[number]]
