"""All that this package needs of vLLM. `engine/` provides it, and so does the tests' fake."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from fastreload.reports import Footprint
from fastreload.restore.trace import Pair, Traceable
from fastreload.worker.origin import Origin

T = TypeVar("T")

WEIGHTS, KV_CACHE = "weights", "kv_cache"
TAGS = frozenset({WEIGHTS, KV_CACHE})


class Role(Enum):
    TARGET = "target"
    DRAFT = "draft"

    def __str__(self) -> str:
        return self.value


class Fitted(NamedTuple):
    """What a check has found of a checkpoint that fits."""

    #: Those of its settings that an API server must apply, since they are not start-up's.
    settings: dict[str, Any]
    #: Call it once they apply. Later checkpoints are then compared with them.
    put_in_force: Callable[[], None]


class Loading(Protocol):
    """One load into a model. Open layers, feed them, and then finish or abandon it."""

    def open(self, names: Iterable[str] | None) -> None:
        """Make the layers that hold these parameters, or else all layers, ready for tensors."""

    def pin(self) -> None:
        """Note every tensor's place and shape, so that `abandon` undoes a load of vLLM's own."""

    def feed(self, pairs: Iterable[Pair]) -> None: ...
    def finish(self) -> None: ...
    def abandon(self) -> None: ...


class Layers(Protocol):
    """A model's layers as they are now. A tied parameter goes by its first name."""

    #: The live parameters that take a checkpoint's bytes as they are. The rest are repacked.
    in_place: dict[str, torch.Tensor]
    #: The parameters of each layer, those that a checkpoint may lack, and those that it fills.
    grouped: list[list[str]]
    optional: set[str]
    loadable: set[str]
    #: Whether a kernel keeps some weight outside the parameters, where no digest sees it.
    hides_weights: bool

    def tracing(self) -> AbstractContextManager[Traceable]: ...
    def loading(self, in_place: bool) -> Loading: ...


class Module(Protocol):
    """The target or the drafter."""

    role: Role
    origin: Origin

    def parameters(self) -> dict[str, torch.Tensor]: ...

    def other_tensors(self) -> list[torch.Tensor]:
        """Return its buffers and attributes, which a load may write and no sleep loses."""

    def buffers(self) -> dict[str, torch.Tensor]:
        """Return those that belong in a checkpoint, and those that kernels derive from weights."""

    def check_fit(self, place: Path, is_served: bool = False) -> Fitted:
        """Raise unless the settings of the checkpoint there are those that the model runs with.

        If it `is_served`, those may differ that an API server can apply.
        """

    def spared(self) -> set[str]:
        """Name the parameters that a level-2 sleep does not discard."""

    def layers(self, borrowed: Collection[int]) -> Layers:
        """`borrowed` has the addresses of the target's storages, which a drafter never writes."""


class Engine(Protocol):
    """One rank of an engine."""

    #: The data-parallel engine, the rank in it, and the size of each kind of parallelism.
    number: int
    rank: int
    layout: Mapping[str, int]
    modules: list[Module]
    can_sleep: bool
    #: Whether each rank has a caller of its own, as under an external launcher.
    has_own_caller: bool
    #: Whether the drafter's weights lie in the target's checkpoint.
    is_mtp: bool
    #: The embedding's shape in a checkpoint, if the head is tied to it.
    tied_shape: tuple[int, ...] | None
    #: Whether a connector keeps computed values, and one that would serve them for any weights.
    has_connector: bool
    unsalted: str | None

    def gather(self, value: T, across_engines: bool) -> list[T]:
        """Return every rank's value, in the same order on all."""

    def sleep(self, level: int) -> None:
        """Free all memory that is mapped, also what a failed sleep or wake has left."""

    def wake_up(self, tags: list[str]) -> None:
        """Map these tags. It waits for no other rank, since one of them may fail."""

    def reconnect(self) -> None:
        """Bring back what a sleep took from the communicators. This call is collective."""

    def footprints(self) -> dict[str, Footprint]:
        """Say what this rank needs of its device, by the device's name, if it takes turns."""

    def room(self, is_cache_empty: bool) -> AbstractContextManager[object]:
        """Make room for a layer's temporaries, or raise."""

    def writing(self) -> AbstractContextManager[object]:
        """Surround writes to the weights. The device has finished them when the block ends."""

    def check_reload(self) -> None: ...

    def note_graphs(self) -> None:
        """Note what the CUDA graphs that have just been captured hold of the weights."""

    def refresh(self) -> None:
        """Drop what was derived from the old weights, or raise if a graph holds some of it."""

    def end_transfer(self) -> None:
        """End vLLM's weight transfer, if one is open."""

    def checkpoint(self) -> tuple[str, str | None]:
        """Return the path and revision that the configuration now gives the target."""

    def set_checkpoint(self, path: str) -> None: ...
