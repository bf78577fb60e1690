"""The bytes of a model's storages that no load writes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from math import prod

import torch

from fastreload.restore.storages import Storages, address
from fastreload.restore.trace import Regions, View

#: A storage with padding is kept in host memory up to this size, and zeroed above it.
_KEEP_BYTES = 1 << 20


class Padding:
    """Make it while the weights are valid, since it keeps a copy of such bytes."""

    def __init__(
        self,
        storages: Storages,
        parameters: Mapping[str, torch.Tensor],
        regions: Regions,
        optional: Collection[str],
    ) -> None:
        """A load writes `regions`, and all of any other parameter that is not `optional`."""
        self._storages = storages
        #: For each storage, where each of its parameters starts, and the regions of it.
        self._loaded: dict[int, list[tuple[int, Mapping[View, int]]]] = defaultdict(list)
        skipped = {id(parameters[name]): parameters[name] for name in parameters.keys() & optional}
        self._optional = {storages.numbers.get(address(each)) for each in skipped.values()}
        # A tied parameter has its regions under one of its names.
        known = {id(parameters[name]): found for name, found in regions.items()}
        most = [0] * len(storages.sizes)
        for parameter in parameters.values():
            number = storages.numbers.get(address(parameter))
            if number is not None and id(parameter) not in skipped:
                whole = {View.of(parameter)._replace(offset=0): parameter.nbytes}
                found, start = known.get(id(parameter), whole), int(parameter.storage_offset())
                self._loaded[number].append((start * parameter.itemsize, found))
                most[number] = max(most[number], min(sum(found.values()), parameter.nbytes))
        #: The storages that a load writes none of, and those that it writes only part of.
        self.untouched = {number for number, nbytes in enumerate(most) if not nbytes}
        self.padded = {n for n, nbytes in enumerate(most) if 0 < nbytes < storages.sizes[n]}
        self._kept = {
            number: storages.data[number].to("cpu", copy=True)
            for number in self.untouched | self.padded
            if number in self.untouched or storages.sizes[number] <= _KEEP_BYTES
        }
        #: Their padding may have held anything at start-up, so its digests prove nothing.
        self.zeroed = self.padded - self._kept.keys()

    def distrust(self) -> None:
        """Have the padding zeroed, as a new model's is. Dummy weights fill it with noise."""
        self._kept = {n: kept for n, kept in self._kept.items() if n not in self.padded}
        self.zeroed = set(self.padded)

    def keep_optional(self, others: Collection[int] = ()) -> None:
        """An update that leaves these out must find them, and the `others`, as they are now."""
        for number in self._kept.keys() & self._optional.union(others):
            self._kept[number].copy_(self._storages.data[number])

    def reset(self, skip: Collection[int] = ()) -> None:
        """Give defined contents to the bytes that a load will not write. Others may change too."""
        for number in self._kept.keys() - skip:
            self._storages.data[number].copy_(self._kept[number])
        for number in self.zeroed.difference(skip):
            self._storages.data[number].zero_()

    def loaded(self, number: int, data: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield the bytes that a load writes of a storage, as views of `data`, which is as long."""
        for start, found in self._loaded[number]:
            for view, nbytes in found.items():
                if nbytes:
                    width = nbytes // prod(view.shape)
                    stride = (*(step * width for step in view.stride), 1)
                    yield data.as_strided((*view.shape, width), stride, start + view.offset * width)
