"""Guesses how a kernel has interleaved the two halves of a parameter's matrices after loading.

The trace sees only the load. So a few live rows are compared with the rows that each possible
interleave would have put there. A wrong guess costs only an image, since digests decide.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import isqrt
from typing import NamedTuple

import torch

from fastreload.restore.hints import Hint

#: How much of a row is compared.
_SAMPLE_BYTES = 64


class Interleave(NamedTuple):
    """Blocks from each half of a matrix take turns. The sizes are in bytes."""

    half: int
    block: int
    #: The half that has the first turn, 0 or 1.
    leader: int

    def loaded_at(self, live_at: int) -> int:
        """Return where the load put the byte that is now at `live_at` of the first matrix."""
        number, within = divmod(live_at, self.block)
        return (number % 2 ^ self.leader) * self.half + number // 2 * self.block + within

    def applied_to(self, hint: Hint) -> Iterator[Hint]:
        """Yield a few hints for each half that `hint` reaches, and none if its rows are short."""
        if hint.rows > 1 and hint.nbytes < self.half:
            return
        for row in range(hint.rows):
            source = hint.tensor_start + row * hint.tensor_step
            at = hint.parameter_start + row * hint.parameter_step
            end = at + hint.nbytes
            while at < end:
                nbytes = min(self.block - at % self.block, end - at)
                count = max(min(self.half - at % self.half, end - at) // self.block, 1)
                count = count if nbytes == self.block else 1
                place = hint.tensor, source, hint.parameter, self._live_at(at)
                yield Hint(*place, nbytes, count, self.block, 2 * self.block)
                source, at = source + count * nbytes, at + count * nbytes

    def _live_at(self, loaded_at: int) -> int:
        half, in_half = divmod(loaded_at, self.half)
        block, within = divmod(in_half, self.block)
        turn = 2 * block + (half % 2 ^ self.leader)
        return half // 2 * 2 * self.half + turn * self.block + within


class Sample:
    """The starts of a few rows of a parameter's first matrix, copied to the host."""

    def __init__(self, parameter: torch.Tensor) -> None:
        """The parameter must be one that `can_take` accepts."""
        height, width = parameter.shape[-2], parameter.shape[-1] * parameter.itemsize
        self._half = height // 2 * width
        # Row `n` starts the second half if blocks have `n` rows, and for no other size.
        rows = (0, *_divisors(height // 2))
        self._places = [row * width for row in rows]
        matrices = parameter.detach().view(torch.uint8).view(-1, width)
        self._starts = matrices[list(rows), :_SAMPLE_BYTES].cpu()

    @staticmethod
    def can_take(parameter: torch.Tensor) -> bool:
        has_halves = parameter.dim() > 1 and parameter.shape[-2] % 2 == 0
        return has_halves and parameter.is_contiguous() and parameter.stride(-1) == 1

    def guess(
        self, hints: Sequence[Hint], read: Callable[[str], torch.Tensor]
    ) -> Interleave | None:
        """Return `None` if the rows are as loaded, or if no interleave explains them.

        `hints` are this parameter's, and `read` gives the bytes of a checkpoint's tensor.
        """
        hints = [hint for hint in hints if hint.parameter_start < 2 * self._half]

        def explains(interleave: Interleave) -> bool:
            return all(
                _may_load(hints, read, interleave.loaded_at(place), self._starts[number])
                for number, place in enumerate(self._places)
            )

        if explains(Interleave(self._half, self._half, leader=0)):
            return None
        possible = (Interleave(self._half, size, n) for size in self._places[1:] for n in (0, 1))
        return next(filter(explains, possible), None)


def _may_load(
    hints: Sequence[Hint], read: Callable[[str], torch.Tensor], at: int, live: torch.Tensor
) -> bool:
    """Whether the load puts the `live` bytes at `at`, or no hint says what it puts there."""
    for hint in hints:
        if hint.parameter_start <= at < hint.parameter_end:
            row, within = divmod(at - hint.parameter_start, max(hint.parameter_step, hint.nbytes))
            if (nbytes := min(hint.nbytes - within, len(live))) > 0:
                start = hint.tensor_start + row * hint.tensor_step + within
                return torch.equal(read(hint.tensor)[start : start + nbytes], live[:nbytes])
    return True


@cache
def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
