"""Real owners and a real queue, over fake engines and devices, in time that is simulated."""

import asyncio
import selectors
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from fastreload.options import Options
from fastreload.server.calls import Call, Kind, Weights
from fastreload.server.desk import FrontDesk
from fastreload.server.engines import Engines
from fastreload.server.owner import Owner
from fastreload.turns.turn import Turn

TAGS = {"weights", "kv_cache"}


class _Clock(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += 1e-6
        if not (ready := super().select(0)):
            assert timeout is not None and self.now < 1e5, "Nothing can go on."
            self.now += timeout
        return ready


def simulate(main, poll_seconds=0.05):
    """Runs a coroutine in an event loop that skips its waits, and has no threads."""
    clock = _Clock()
    loop, errors = asyncio.SelectorEventLoop(clock), []
    loop.time = lambda: clock.now
    loop.set_exception_handler(lambda _, context: errors.append(context))

    async def at_once(_, work, *args):
        return work(*args)

    loop.run_in_executor = at_once
    wall = SimpleNamespace(time=lambda: 1e9 + clock.now)
    with (
        mock.patch("fastreload.turns.turn.time", wall),
        mock.patch("fastreload.turns.tickets.time", wall),
        mock.patch("fastreload.server.policy.POLL_SECONDS", poll_seconds),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        result = runner.run(main)
        assert not errors, errors
    return result


def used(folder):
    """A queue whose folder is new or has been emptied would first wait for holders to show."""
    (folder / "turns").mkdir(parents=True, exist_ok=True)
    (folder / "turns" / "lock").touch()


def now():
    return asyncio.get_running_loop().time()


class Client:
    """Stands for vLLM's `AsyncLLM`. A device that another engine holds is out of memory.

    Once it has died or while it is stuck, no call returns.
    """

    def __init__(self, devices, holders):
        self.devices, self.holders = devices, holders
        self.level, self.tags, self.is_partial = None, set(), False
        self.resumed, self.is_alive, self.running = asyncio.Event(), asyncio.Event(), set()
        self.resumed.set(), self.is_alive.set()
        self.has_ended = self.is_trained = False
        #: The error of each kind of call that is to fail, and the calls that were made.
        self.faults, self.calls = {}, []
        #: The weights that it has, and those that the model's path leads to.
        self.collisions, self.version, self.on_disk = 0, "0", "0"
        self._map()

    async def collective_rpc(self, method, args=(), kwargs=None):
        await self.is_alive.wait()
        try:
            return await getattr(self, method.removeprefix("_"))(**kwargs or {})
        except RuntimeError as error:
            return [{"ok": False, "error": str(error)}]

    async def fastreload_observe(self):
        await asyncio.sleep(0.001)
        model = {"state": "valid", "bytes": 1, "updated": self.is_trained}
        model |= {"checkpoint": self.version, "digest": self.version}
        rank = {"ok": True, "level": self.level, "mapped": "weights" not in self.tags, "last": None}
        rank |= {"refusal": None, "partial": self.is_partial, "footprints": {}}
        core = {"is_paused": not self.resumed.is_set(), "is_draining": False, "is_running": False}
        core["has_requests"] = bool(self.running)
        # vLLM's tags do not follow a load.
        return [
            core
            | {"tags": sorted(self.tags and TAGS), "ranks": [rank | {"models": {"target": model}}]}
        ]

    async def fastreload_prefetch(self, **_):
        return await self._call("prefetch", 0.01)

    async def fastreload_check_roll_out(self, place):
        await self._call("check", 0.1)
        return [{"ok": True, "place": self.on_disk, "settings": {}}]

    async def fastreload_roll_out(self, place, **_):
        assert not (self.resumed.is_set() or self.running)
        await self._map_weights()
        if "mixed" in self.faults:
            return [{"ok": True}, {"ok": False, "error": "A shard has changed."}]
        await self._call(f"load {place}" if f"load {place}" in self.faults else "load", 1)
        self.version = place
        return [{"ok": True}]

    fastreload_switch = fastreload_roll_out

    async def fastreload_status(self):
        return await self._call("prefetch", 0.01)

    async def fastreload_wake(self):
        seconds = 1 if "weights" in self.tags else 0
        await self._map_weights()
        return await self._call("wake", seconds)

    async def wake_up(self, tags=None):
        await self._map_weights()
        if not tags:
            self.level, self.tags = None, set()
            self.resumed.set()

    async def wake_all(self):
        """As vLLM's own route does."""
        await self.fastreload_wake()
        await self.wake_up()

    async def sleep(self, level, mode, **_):
        await self.is_alive.wait()
        self.resumed.clear()
        for request in self.running if mode == "abort" else ():
            request.cancel()
        if level:
            await self._call(f"sleep {level}", 0.2)
            self.level = self.level if "weights" in self.tags else level
            self.tags, self.is_partial = set(TAGS), False
            self._unmap()

    async def reset_prefix_cache(self, **_):
        return True

    reset_encoder_cache = reset_prefix_cache

    async def generate(self, seconds):
        """Returns the version of the weights, or "abort". A pause freezes it."""

        async def steps():
            versions = set()
            for _ in range(4):
                await self.resumed.wait(), await self.is_alive.wait()
                assert not self.tags and all(self.holders[d] is self for d in self.devices)
                versions.add(self.version)
                await asyncio.sleep(seconds / 4)
            [version] = versions
            return version

        self.running.add(request := asyncio.ensure_future(steps()))
        try:
            await asyncio.wait([request])
        finally:
            self.running.discard(request)
            request.cancel()
        return "abort" if request.cancelled() else request.result()

    def die(self, *_):
        self.has_ended, self.is_alive = True, asyncio.Event()
        for request in self.running:
            request.cancel()
        self._unmap()

    async def _map_weights(self):
        await self.is_alive.wait()
        self.is_partial = bool(self.tags)
        self._map()
        self.is_partial = False
        self.tags.discard("weights")

    def _unmap(self):
        for device in self.devices:
            if self.holders.get(device) is self:
                del self.holders[device]

    def _map(self):
        for device in self.devices:
            if self.holders.setdefault(device, self) is not self:
                self.collisions += 1
                raise RuntimeError(f"OutOfMemoryError: device {device} is out of memory.")

    async def _call(self, name, seconds):
        self.calls.append(name)
        await asyncio.sleep(seconds)
        await self.is_alive.wait()
        if name in self.faults:
            raise RuntimeError(self.faults[name])
        return [{"ok": True}]


@dataclass
class Frontend:
    engine_client: Client
    can_sleep = True

    @property
    def has_ended(self):
        return self.engine_client.has_ended


class Refused(str):
    """The text of a request's 503."""


class Server:
    @classmethod
    async def start(cls, folder: Path, name, devices="0", holders=None, **options):
        used(folder)
        self, options = cls(), Options.parse(options)
        self.turn = Turn(folder, name, name, devices * options.take_turns)
        while options.take_turns and not self.turn.step(True).is_holding:
            await asyncio.sleep(0.1)
        self.engines = Client(devices, {} if holders is None else holders)
        engines = Engines(Frontend(self.engines))
        engines.kill, engines.disk_bytes = self.engines.die, lambda _: 0
        self.owner = Owner(engines, await engines.look(), Weights(name, "0"), options, self.turn)
        self.desk = FrontDesk(self.owner, engines)
        self.owner.start()
        return self

    @property
    def state(self):
        return self.owner.counts.logged[0].value

    async def status(self):
        return (await self.desk.query("status"))["server"]

    async def order(self, kind, **fields):
        return await self.desk.ask(Call(Kind[kind.upper()], **fields))

    async def request(self, seconds=0.1, weights=None):
        """Returns what the engine gave, or the refusal."""
        call = Call(Kind.REQUEST, weights=weights and Weights(weights, weights))
        try:
            if not (answer := await self.owner.ask(call))["ok"]:
                return Refused(answer["error"])
            return await self.engines.generate(seconds)
        finally:
            await self.desk.leave(call.id, True)

    async def call_vllm(self, kind, action, mode="wait"):
        """Makes an operator's call on one of vLLM's own routes, and returns whether it worked."""
        call, is_ok = Call(Kind[kind.upper()], mode=mode, is_vllms=True), False
        if (await self.desk.ask(call))["ok"]:
            try:
                await action()
                is_ok = True
            except RuntimeError:
                pass
            await self.desk.leave(call.id, is_ok)
        return is_ok

    def freeze(self):
        """Stops the API server. Its files stay locked."""
        for task in self.owner._tasks:
            task.cancel()

    def kill(self):
        """Leaves its files in the folder, unlocked."""
        self.freeze()
        self.engines.die()
        self.turn.file.close()
