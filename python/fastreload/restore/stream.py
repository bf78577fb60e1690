"""The stream route: feeds checkpoints to one or more models, reading ahead for all of them."""

from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch

from fastreload.checkpoint.catalog import Catalog
from fastreload.device import Delivery, Device, Use
from fastreload.device.host import Host
from fastreload.device.memory import Lazy


@dataclass
class Feed:
    """One model's tensors.

    The model is offered every tensor in the checkpoint. Those numbered in `reads` are read
    ahead, and the rest only if it touches them, so a wrong `reads` costs nothing but time.
    """

    catalog: Catalog
    reads: Collection[int]
    use: Use = Use.SLICE
    #: Known once the stream is closed.
    bytes_read: int = 0
    uncached_bytes: int = 0


@contextmanager
def stream(
    feeds: Sequence[Feed], device: Device
) -> Iterator[list[Iterator[tuple[str, torch.Tensor]]]]:
    """Starts reading for all `feeds`, and gives their (name, tensor) pairs. Take them in turn.

    Leaving the block raises `CheckpointError` if a file changed while it was in use.
    """
    # A tensor that several feeds read is read for the first and held for the others.
    held: dict[tuple[Catalog, int], torch.Tensor] = {}
    orders, shared = [], []
    for turn, feed in enumerate(feeds):
        same = [(t, other.reads) for t, other in enumerate(feeds) if other.catalog is feed.catalog]
        orders.append(sorted(set(feed.reads).difference(*(r for t, r in same if t < turn))))
        shared.append({number for t, reads in same if t > turn for number in reads})
        feed.bytes_read = sum(feed.catalog.entries[number].nbytes for number in orders[-1])

    def pairs(turn: int, delivery: Delivery) -> Generator[tuple[str, torch.Tensor], None, None]:
        catalog, own, lazy = feeds[turn].catalog, set(orders[turn]), Lazy(delivery.reader)
        for number, entry in enumerate(catalog.entries):
            if number in own:
                held[catalog, number] = next(delivery.tensors)
            if (catalog, number) not in held:
                yield entry.name, lazy.tensor(entry)
            elif number in shared[turn]:
                # A copy, since a loader may edit what it is given.
                yield entry.name, held[catalog, number].clone()
            else:
                yield entry.name, held.pop((catalog, number))

    total = max(sum(feed.bytes_read for feed in feeds), 1)
    with ExitStack() as stack:
        deliveries = []
        for feed, order in zip(feeds, orders, strict=True):
            # A quarter is shared evenly, so that a small drafter still has large batches.
            share = 0.75 * feed.bytes_read / total + 0.25 / len(feeds)
            # Of the files' own pages, each rank copies only its slice. Staging would copy them all.
            is_sliced = feed.use is Use.SLICE and device.limits.local_ranks > 1
            via = Host(device.limits) if is_sliced else device
            deliveries.append(
                stack.enter_context(via.receive(feed.catalog, order, feed.use, share))
            )
        try:
            # Closed here, since loaders leave them in cycles, where they would hold the staging.
            yield [stack.enter_context(closing(pairs(*each))) for each in enumerate(deliveries)]
        finally:
            # Also after an error, which a changed file may well have caused.
            for delivery in deliveries:
                delivery.reader.check()
    for feed, delivery in zip(feeds, deliveries, strict=True):
        feed.uncached_bytes = delivery.uncached_bytes
