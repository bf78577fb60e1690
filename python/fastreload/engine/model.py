"""The target's or the drafter's weights on one rank: their state, and what is known of them."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from fnmatch import fnmatch
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.utils.torch_utils import set_default_torch_dtype

from fastreload.device import Device
from fastreload.engine import releases
from fastreload.engine.layers import Layers
from fastreload.engine.loading import Loading
from fastreload.engine.origin import Origin
from fastreload.engine.survey import Survey
from fastreload.errors import some
from fastreload.restore.marks import Marks
from fastreload.restore.snapshot import Snapshot
from fastreload.restore.storages import Storages
from fastreload.restore.trace import Pair, View


class State(str, Enum):
    VALID = "valid"
    #: By a level-2 sleep. What they held before it is on record.
    DISCARDED = "discarded"
    #: A load stopped half way. Only a whole new set of weights helps.
    FAILED = "failed"


class Model:
    def __init__(
        self, worker: Any, device: Device, origin: Origin, target: "Model | None" = None
    ) -> None:
        self._worker, self.device, self.origin, self._target = worker, device, origin, target
        self.role = "draft" if target else "target"
        self.module: torch.nn.Module = worker.get_draft_model() if target else worker.get_model()
        self.state = State.VALID
        #: Why the last attempt to make them valid failed.
        self.error: str | None = None
        #: After a failed update: the regions of each parameter that it wrote. The rest are good.
        self.owed: dict[str, set[View]] | None = None
        self.storages = self._find_storages()
        #: As last recorded: at start-up, by a load, or before a sleep.
        self.digests = device.digests(self.storages.data)
        #: As start-up or the last load of a checkpoint left them.
        self.loaded_digests = self.digests
        self.snapshot: Snapshot | None = None
        self._marks: Marks | None = None
        self._survey: tuple[Layers, Survey] | None = None

    @property
    def is_updated(self) -> bool:
        """Whether the recorded weights came from somewhere other than a checkpoint."""
        return not torch.equal(self.digests, self.loaded_digests)

    @property
    def survey(self) -> Survey:
        return self._surveyed()[1]

    @property
    def layers(self) -> Layers:
        return self._surveyed()[0]

    @property
    def is_marked(self) -> bool:
        return self._marks is not None

    def summary(self) -> dict[str, Any]:
        return {"tensors": sum(map(len, self.storages.names)), "bytes": sum(self.storages.sizes)}

    def live_digests(self) -> torch.Tensor:
        self.follow_storages()
        return self.device.digests(self.storages.data)

    def follow_storages(self) -> None:
        """Someone may have given a parameter new memory, as in `parameter.data = tensor`."""
        if not self.storages.is_same(found := self._find_storages()):
            self.storages, self._survey, self._marks = found, None, None

    def prepare(self) -> None:
        """Call it before anything that may spoil the weights or take the layers apart."""
        survey = self.survey
        if self.state is State.VALID:
            survey.keep_optional()

    def become(self, state: State, error: str | None = None) -> None:
        self.state, self.error, self._marks, self.owed = state, error, None, None

    def mark(self, written: Collection[int] = ()) -> None:
        """Lets `settle` see a trainer's writes to weights that are not valid.

        The storages in `written` stay as the trainer left them.
        """
        if self._marks:
            self.survey.reset({*written, *self._preserved()})
            self._marks.renew(written)
            return
        preserved = self._preserved()
        self.survey.reset(preserved)
        numbers = set(range(len(self.storages.sizes))) - preserved - self.survey.untouched
        self._marks = Marks(self.storages, sorted(numbers), self.survey.padded)

    def _preserved(self) -> set[int]:
        """The storages that vLLM was told to keep through a sleep, if nothing has hurt them."""
        patterns = self._worker.model_config.sleep_preserve_parameter_names
        if not patterns or self.state is not State.DISCARDED or self.error:
            return set()
        prefix = "draft." if self._target else ""
        return {
            number
            for number, names in enumerate(self.storages.names)
            if any(fnmatch(prefix + name, pattern) for name in names for pattern in patterns)
        }

    def settle(self) -> tuple[list[int], list[int]]:
        """Weights are valid again once someone has written them all.

        Returns the storages that are not yet fully written, and those that were written to.
        """
        if self._marks is None:
            return [], []
        unwritten, touched = self._marks.check()
        if not unwritten:
            self._marks.lift()
            self.become(State.VALID)
        return unwritten, touched

    def refusal(self) -> str | None:
        """Why these weights must not serve."""
        unwritten, touched = self.settle()
        if self.state is State.VALID:
            return None
        if self.error and not touched:
            return self.error
        names = self.storages.names_in(unwritten)
        what = f"{self.role} tensor {some(names)}" if names else f"the {self.role}'s weights"
        since = "a load failed" if self.state is State.FAILED else "the level-2 sleep"
        return (
            f"Nothing has written {what} since {since}; write them, or call "
            f'fastreload_reload(models="{self.role}"), and then wake again.'
        )

    def load(self, pairs: Iterable[Pair], in_place: bool) -> None:
        """A whole set of weights."""
        self.survey.reset()
        loading = self.loading(in_place)
        try:
            loading.open(self.layers.own)
            loading.feed(pairs)
            loading.finish()
        except BaseException:
            loading.abandon()
            raise

    def loading(self, in_place: bool = True) -> Loading:
        return Loading(
            self.layers, self._context, self.origin.config, self._worker.device, in_place
        )

    def _find_storages(self) -> Storages:
        borrowed = self._target.storages.numbers if self._target else ()
        return Storages(self.module.named_parameters(remove_duplicate=False), borrowed)

    def _surveyed(self) -> tuple[Layers, Survey]:
        if self._survey is None:
            with self._context():
                layers = Layers(self.module, self._target.storages.numbers if self._target else ())
            self._survey = layers, Survey(layers, self.storages, self.origin.catalog, self._context)
        return self._survey

    @contextmanager
    def _context(self) -> Iterator[None]:
        """What vLLM sets up around this model's `load_weights`."""
        with torch.no_grad(), ExitStack() as stack:
            stack.enter_context(set_current_vllm_config(self._worker.vllm_config))
            stack.enter_context(set_default_torch_dtype(self.origin.config.dtype))
            if self._target:
                stack.enter_context(releases.draft_context(self._worker.model_runner, self.module))
            yield
