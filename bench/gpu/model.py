"""A model with fused parameters and seeded weights, which loads as vLLM's models do."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable

import torch

from gpu.shapes import BLOCK_ROWS, Part

Pairs = Iterable[tuple[str, torch.Tensor]]


def contents(part: Part, device: torch.device) -> torch.Tensor:
    """The same each time, so that no second copy is needed to tell what a weight should be."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(part.name.encode()))
    return torch.randn(part.shape, generator=generator, dtype=part.dtype, device=device)


def _count(part: Part) -> int:
    return math.prod(part.shape) // (1 if part.halved is None else 2)


def _taken(part: Part, tensor: torch.Tensor) -> torch.Tensor:
    """What the model takes of a checkpoint's tensor, in the shape of its place."""
    if part.halved is not None:
        return tensor.narrow(part.halved, 0, part.shape[part.halved] // 2)
    if part.turn is not None:
        return tensor.view(-1, math.gcd(BLOCK_ROWS, part.shape[0]), part.shape[1])
    return tensor


class Model:
    def __init__(self, parts: list[Part], allocate: Callable[[int], torch.Tensor]) -> None:
        self.parts = {part.name: part for part in parts}
        self._starts: dict[str, int] = {}
        counts = Counter[str]()
        for part in parts:
            self._starts[part.name] = counts[part.parameter]
            counts[part.parameter] += _count(part)
        self.parameters = {n: allocate(2 * c).view(torch.bfloat16) for n, c in counts.items()}

    def load_weights(self, pairs: Pairs) -> None:
        for name, tensor in pairs:
            self.load(name, tensor)

    def load(self, name: str, tensor: torch.Tensor) -> None:
        if name in self.parts:
            self._slot(self.parts[name]).copy_(_taken(self.parts[name], tensor))

    def reset(self) -> None:
        for part in self.parts.values():
            slot = self._slot(part)
            slot.copy_(_taken(part, contents(part, slot.device)))

    def destroy(self) -> None:
        """Woken memory may well hold the old weights, which would hide a wake that did nothing."""
        for parameter in self.parameters.values():
            parameter.view(torch.int16).fill_(-1)

    def is_right(self) -> bool:
        """Compares every bit with the seed's, using neither the files nor a digest."""
        return all(map(self._is_right, self.parts.values()))

    def forward(self) -> torch.Tensor:
        """Depends on every weight."""
        return torch.stack([p.sum(dtype=torch.float32) for p in self.parameters.values()])

    def _is_right(self, part: Part) -> bool:
        slot = self._slot(part)
        expected = _taken(part, contents(part, slot.device)).to(slot.dtype)
        return torch.equal(slot.view(torch.int16), expected.view(torch.int16))

    def _slot(self, part: Part) -> torch.Tensor:
        start, count = self._starts[part.name], _count(part)
        flat, shape = self.parameters[part.parameter], list(part.shape)
        if part.turn is not None:
            both = flat[start - part.turn * count :][: 2 * count]
            return both.view(-1, 2, math.gcd(BLOCK_ROWS, shape[0]), shape[1])[:, part.turn]
        if part.halved is not None:
            shape[part.halved] //= 2
        return flat[start : start + count].view(shape)
