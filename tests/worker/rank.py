"""One rank of a fake engine. It is as harsh as a GPU, and any of its calls can be made to fail."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from fastreload import WorkerExtension
from fastreload.device import Limits
from fastreload.device.host import Host
from fastreload.engine.internals import ATTRIBUTES
from fastreload.worker.controller import Controller
from fastreload.worker.engine import TAGS, WEIGHTS
from worker.model import SHAPE, TARGET, Module

PATIENCE = 20
UNMAPPED = -9.0


class Crash(BaseException):
    """What would have killed or hung a real engine. The code under test cannot catch it."""


class Group:
    def __init__(self, size):
        self._barrier = threading.Barrier(size, self._publish, timeout=PATIENCE)
        self._given, self._gathered = [None] * size, []

    def gather(self, place, values):
        self._given[place] = values
        try:
            self._barrier.wait()
        except threading.BrokenBarrierError:
            raise Crash("A rank was left waiting.") from None
        return self._gathered

    def _publish(self):
        self._gathered = [value for values in self._given for value in values]


class Device(Host):
    def __init__(self, rank, staging_bytes):
        super().__init__(Limits(staging_bytes, local_ranks=1024))
        self._rank = rank

    def digests(self, storages):
        self._rank.touch("digests")
        return super().digests(storages)

    def replay(self, plans):
        self._rank.touch("replay")
        found = super().replay(plans)
        self._rank.touch("replayed")
        return found


class Rank:
    """The `Engine` of `worker/engine.py`."""

    tied_shape, can_sleep, has_connector, unsalted = SHAPE, True, False, None
    has_own_caller, gathers = False, 0

    def __init__(self, number, rank, layout, groups, folder, is_mtp, module=Module):
        self.number, self.rank, self.layout, self._groups = number, rank, layout, groups
        self.is_mtp, self.path = is_mtp, (str(folder), None)
        self.modules = [module(self, folder)]
        self.asleep, self._backup = set(), None
        self.has_room = self.is_transferring = False
        self.calls, self._fault = [], None

    def fail(self, call=None, after=0, error=OSError):
        """Lets `after` calls pass, of this name or of any, and fails the next."""
        self._fault = [call, after, error]

    def heal(self):
        """Returns whether the fault has struck."""
        fault, self._fault = self._fault, None
        return fault is None

    def hit(self, call):
        self.calls.append(call)
        if self._fault and self._fault[0] in (None, call):
            self._fault[1] -= 1
            if self._fault[1] < 0:
                error, self._fault = self._fault[2], None
                raise error(f"{call} broke")

    def touch(self, call):
        if WEIGHTS in self.asleep:
            raise Crash(f"{call} touched unmapped memory.")
        self.hit(call)

    def gather(self, value, across_engines):
        self.gathers += 1
        values = self._groups[0].gather(self.rank, [value])
        return self._groups[1].gather(self.number, values) if across_engines else values

    def sleep(self, level):
        self.hit("sleep")
        if WEIGHTS not in self.asleep:
            self._backup = [
                (t, t.clone()) for t, is_lost in self._memory() if level < 2 or not is_lost
            ]
            for tensor, _ in self._memory():
                tensor.fill_(UNMAPPED)
        self.asleep.add(WEIGHTS)
        self.hit("half asleep")
        self.asleep |= TAGS
        self.hit("slept")

    def wake_up(self, tags):
        self.hit("wake_up")
        if WEIGHTS in self.asleep.intersection(tags):
            if any((tensor != UNMAPPED).any() for tensor, _ in self._memory()):
                raise Crash("Something wrote to unmapped memory.")
            for tensor, saved in self._backup:
                tensor.copy_(saved)
        self.asleep.difference_update(tags)
        self.hit("woke")

    def reconnect(self):
        pass

    note_graphs = reconnect

    def footprints(self):
        return {}

    @contextmanager
    def room(self, is_cache_empty):
        self.hit("room")
        self.has_room = True
        try:
            yield
        finally:
            self.has_room = False
        self.hit("give back")

    @contextmanager
    def writing(self):
        yield
        self.hit("synchronize")

    def check_reload(self):
        self.hit("check_reload")

    def refresh(self):
        self.touch("refresh")

    def end_transfer(self):
        self.is_transferring = False

    def checkpoint(self):
        return self.path

    def set_checkpoint(self, path):
        self.path = path, None

    def _memory(self):
        """Yields each tensor in the pool, and whether level 2 discards it."""
        for module in self.modules:
            yield from ((t, True) for name, t in module.live.items() if name not in module.kept)
            yield from ((tensor, False) for tensor in module.other_tensors())


class Worker(WorkerExtension):
    """What vLLM's worker does by itself. The real patches wrap it."""

    model_runner = SimpleNamespace(**dict.fromkeys(ATTRIBUTES["model_runner"].split()))

    def __init__(self, rank, options):
        self.rank = rank
        self._fastreload = Controller(rank, options, Device(rank, options.staging_bytes))

    def compile_or_warm_up_model(self):
        pass

    determine_available_memory = disable_extensible_kv_cache = compile_or_warm_up_model

    def discard(self, tags):
        self.rank.asleep.update(tags)

    def reload_weights(self, pairs, path, is_checkpoint_format):
        loading = self.rank.modules[0].loading(in_place=False)
        loading.open(TARGET)
        loading.feed(pairs)
        loading.finish()

    def start_weight_update(self, number=0):
        self.rank.touch("start")
        self.rank.is_transferring, self._transferred = True, self.rank.modules[number]

    def start_draft_weight_update(self):
        Worker.start_weight_update(self, -1)

    def update_weights(self, update_info):
        self._check_transferring()
        for parameter in update_info["parameters"]:
            self.rank.touch("receive")
            self._transferred.overwrite([parameter], update_info["version"])

    def finish_weight_update(self):
        self._check_transferring()
        self._transferred.derive()
        self.rank.touch("finish")
        self.rank.is_transferring = False

    def add_lora(self, request):
        self.rank.touch("add_lora")
        return True

    def execute_model(self, scheduler_output):
        if self.rank.asleep:
            raise Crash("A request ran on unmapped memory.")
        return torch.cat([module.live["norm"] for module in self.rank.modules[:1]])

    def _check_transferring(self):
        if not self.rank.is_transferring:
            raise RuntimeError("start_weight_update must be called first.")

    # The patches never call these.
    load_model = sleep = wake_up = pin_lora = None
