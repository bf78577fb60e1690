"""A fake of vLLM's executor, core and `LLM`, with their habits, under the real patches."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum
from types import MappingProxyType, SimpleNamespace

from fastreload.engine import caches, patches
from fastreload.options import Options
from fastreload.worker.engine import TAGS
from worker import model
from worker.rank import Crash, Group, Rank, Worker

_THREADS = ThreadPoolExecutor(16)


def at_once(actions):
    """Returns what each gave or raised. A crash of one is raised."""

    def outcome(action):
        try:
            return action()
        except BaseException as error:
            return error

    others = [_THREADS.submit(outcome, action) for action in actions[1:]]
    outcomes = [outcome(actions[0]), *(other.result() for other in others)]
    for found in outcomes:
        if isinstance(found, Crash | AssertionError):
            raise Crash(found) from found
    return outcomes


class Pause(Enum):
    UNPAUSED, PAUSED_NEW, PAUSED_ALL = range(3)


class Executor:
    vllm_config = SimpleNamespace(kv_transfer_config=None, ec_transfer_config=None)

    def __init__(self, workers):
        self.workers, self.driver_worker, self.sleeping_tags = workers, workers[0], set()

    @property
    def is_sleeping(self):
        return bool(self.sleeping_tags)

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        calls = [getattr(worker, method) for worker in self.workers]
        *firsts, last = replies = at_once([lambda c=c: c(*args, **kwargs or {}) for c in calls])
        for reply in firsts:
            if isinstance(reply, BaseException):
                raise Crash("vLLM would leave the later ranks' replies unread.") from reply
        if isinstance(last, BaseException):
            raise last
        return replies

    def sleep(self, level):
        if "weights" not in self.sleeping_tags:
            self.collective_rpc("sleep", kwargs={"level": level})
            self.sleeping_tags |= TAGS

    def wake_up(self, tags):
        if self.is_sleeping and self.sleeping_tags.issuperset(tags or ()):
            self.collective_rpc("wake_up", kwargs={"tags": tags})
            self.sleeping_tags -= set(tags or TAGS)


class Scheduler:
    pause_state, running = Pause.UNPAUSED, 0
    requests = MappingProxyType({})

    def set_pause_state(self, state):
        self.pause_state = state


class Core:
    def __init__(self, executor):
        self.model_executor, self.scheduler, self._on_idle = executor, Scheduler(), []
        self.cached, self.can_reset = False, True

    def step(self):
        """Returns whether the scheduler ran a request."""
        scheduler = self.scheduler
        is_draining = scheduler.pause_state is Pause.PAUSED_NEW and scheduler.running
        if has_run := scheduler.pause_state is Pause.UNPAUSED or is_draining:
            output = SimpleNamespace(total_num_scheduled_tokens=1)
            for worker in self.model_executor.workers:
                worker.execute_model(output)
            self.cached = True
        return bool(has_run)

    def finish_requests(self):
        if self.scheduler.pause_state is not Pause.PAUSED_ALL:
            self.scheduler.running = 0
        while self._on_idle:
            self._on_idle.pop().set_result(None)

    def pause_scheduler(self, mode="abort", clear_cache=True):
        self.scheduler.running *= mode != "abort"
        self.scheduler.pause_state = Pause.PAUSED_ALL if mode == "keep" else Pause.PAUSED_NEW
        if mode == "wait" and self.scheduler.running:
            self._on_idle.append(Future())
            return self._on_idle[-1]
        self.scheduler.running *= not clear_cache
        return None

    def resume_scheduler(self):
        self.scheduler.pause_state = Pause.UNPAUSED

    def is_scheduler_paused(self):
        return self.scheduler.pause_state is not Pause.UNPAUSED

    def is_sleeping(self):
        return self.is_scheduler_paused() or self.model_executor.is_sleeping

    def sleep(self, level=1, mode="abort"):
        pause, slept = self.pause_scheduler(mode, clear_cache=level > 0), Future()
        if level == 0:
            return pause
        if pause is None:
            return self.model_executor.sleep(level)

        def sleep(_):
            self.scheduler.running = 0
            [outcome] = at_once([lambda: self.model_executor.sleep(level)])
            slept.set_exception(outcome) if outcome else slept.set_result(None)

        pause.add_done_callback(sleep)
        return slept

    def wake_up(self, tags=None):
        self.model_executor.wake_up(tags)
        if not self.model_executor.is_sleeping:
            self.resume_scheduler()

    def release_kv_cache_memory(self):
        if self.is_scheduler_paused() and not (
            self.scheduler.running or self.model_executor.is_sleeping
        ):
            self.model_executor.collective_rpc("discard", args=(("kv_cache",),))
            self.model_executor.sleeping_tags.add("kv_cache")

    def reset_prefix_cache(self, reset_running_requests, reset_connector):
        self.cached &= not self.can_reset
        self.scheduler.running *= not reset_running_requests
        return self.can_reset

    def reset_encoder_cache(self):
        pass

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        return self.model_executor.collective_rpc(method, timeout, args, kwargs)


class CoreProcess(Core):
    pause_scheduler = Core.pause_scheduler


class CoreInStep(CoreProcess):
    """One of the data-parallel engines of an MoE model."""

    ignore_start_dp_wave = False

    def pause_scheduler(self, *args, **kwargs):
        self.ignore_start_dp_wave = True
        return super().pause_scheduler(*args, **kwargs)

    def resume_scheduler(self):
        if self.ignore_start_dp_wave:
            super().resume_scheduler()
            self.ignore_start_dp_wave = False


_FAKES = {"Executor": Executor, "EngineCore": Core, "EngineCoreProc": CoreProcess}
for _patch in patches.PATCHES:
    # The fakes are not made from vLLM's configuration.
    if (_fake := _FAKES.get(_patch.owner)) and _patch.method not in ("__init__", "add_request"):
        patches.patch_class(_fake, _patch)


class LLM:
    """Sends each call to all of its cores, and raises the first failure."""

    def __init__(self, cores):
        self.cores, self.llm_engine = cores, self

    def __getattr__(self, name):
        def call(*args, **kwargs):
            replies = at_once([lambda c=c: getattr(c, name)(*args, **kwargs) for c in self.cores])
            for reply in replies:
                if isinstance(reply, BaseException):
                    raise reply
            is_joined = name == "collective_rpc" and len(replies) > 1
            return [rank for engine in replies for rank in engine] if is_joined else replies[0]

        return call


class Engine(LLM):
    """`drafter` is "mtp", "apart" for one with a checkpoint of its own, or "last" for an MTP
    drafter that only the last rank has. With `launched`, each rank has a caller of its own.
    """

    def __init__(
        self, folder, ranks=1, *, engines=1, drafter="mtp", launched=False, prepare=None, **options
    ):
        self.is_hasty = options.pop("is_hasty", False)
        self.folder, self.ranks = folder / "model", []
        model.write(self.folder, options.pop("checkpoint", None) or model.tensors(0))
        if drafter == "apart":
            model.write(folder / "drafter", model.tensors(0, model.DRAFT["fc"]))
        layout, module = {"tensor": ranks, "data": engines}, options.pop("module", model.Module)
        within, across = (
            [Group(ranks) for _ in range(engines)],
            [Group(engines) for _ in range(ranks)],
        )
        for number, place in (divmod(each, ranks) for each in range(engines * ranks)):
            groups, is_mtp = (within[number], across[place]), drafter in ("mtp", "last")
            rank = Rank(number, place, layout, groups, self.folder, is_mtp, module)
            if drafter and (drafter != "last" or place == ranks - 1):
                home = folder / "drafter" if drafter == "apart" else self.folder
                rank.modules.append(model.Module(rank, home, rank.modules[0]))
            rank.has_own_caller = launched
            if prepare:
                prepare(rank)
            self.ranks.append(rank)
        self.caches = [folder / f"cache-{number}" for number in range(len(self.ranks))]
        if shared_cache := options.get("cache_dir"):
            self.caches = [shared_cache] * len(self.ranks)
        chosen = [Options.model_construct(**options | {"cache_dir": c}) for c in self.caches]
        pairs = zip(self.ranks, chosen, strict=True)
        self.workers = at_once([lambda pair=pair: Worker(*pair) for pair in pairs])
        for worker in self.workers:
            if isinstance(worker, BaseException):
                raise worker
            patches.patch_worker(worker, may_raise=launched or worker.rank.rank == ranks - 1)
        for outcome in at_once([worker.compile_or_warm_up_model for worker in self.workers]):
            if outcome:
                raise outcome
        self.settle()
        size, kind = 1 if launched else ranks, CoreInStep if engines > 1 else CoreProcess
        starts = range(0, len(self.workers), size)
        super().__init__([kind(Executor(self.workers[start:][:size])) for start in starts])
        at_once([lambda core=core: caches.begin(core) for core in self.cores])

    def end(self):
        """Lets go of its images and its record, as its death would."""
        for controller in (worker._fastreload for worker in self.workers):
            saves, images = (
                controller.saves,
                [i for m in controller.models for i in m.saver._images],
            )
            for hold in [*saves._kept, *(saves._record or [None])[1:], *(i._hold for i in images)]:
                hold.release()

    def settle(self):
        """Waits for what the workers do in the background, and changes nothing in them."""
        while not self.is_hasty and any(w.fastreload_status()["preparing"] for w in self.workers):
            time.sleep(0.001)

    def rpc(self, method, *args, **kwargs):
        return self.collective_rpc(method, args=args, kwargs=kwargs)

    def ask(self, method, **kwargs):
        """Returns the first failure or the first report."""
        return min(self.rpc(method, **kwargs), key=lambda report: report["ok"])

    def reload(self, **kwargs):
        report = self.ask("fastreload_reload", **kwargs)
        assert report["ok"], report["error"]
        return report

    def status(self):
        return self.ask("fastreload_status")

    def overwrite(self, parameters, version):
        for module in (module for rank in self.ranks for module in rank.modules):
            module.overwrite(parameters, version)

    def serves(self, version=0, names=model.NAMES, rest=0):
        """Whether a request runs now, on this version of these tensors and `rest` of the others."""
        versions = dict.fromkeys(model.NAMES, rest) | dict.fromkeys(names, version)
        modules = [module for rank in self.ranks for module in rank.modules]
        return all(core.step() for core in self.cores) and all(m.holds(versions) for m in modules)
