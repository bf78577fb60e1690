"""Real keepers and a real queue, over fake engines and devices, in time that is simulated."""

import asyncio
import selectors
from pathlib import Path

from fastreload.engine.routes import Effect
from fastreload.errors import WakeError
from fastreload.options import Options
from fastreload.server.control import Control
from fastreload.server.keeper import Keeper
from fastreload.server.place import Place
from fastreload.server.view import View
from fastreload.server.visits import Refused
from fastreload.turns import Turn


class _Clock(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += 1e-6
        if not (ready := super().select(0)):
            assert timeout is not None and self.now < 1e5, "Nothing can go on."
            self.now += timeout
        return ready


def simulate(main):
    """Runs a coroutine in an event loop that skips its waits."""
    clock = _Clock()
    loop, errors = asyncio.SelectorEventLoop(clock), []
    loop.time = lambda: clock.now
    loop.set_exception_handler(lambda _, context: errors.append(context))
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        result = runner.run(main)
        assert not errors
    return result


def now():
    return asyncio.get_running_loop().time()


class Engines:
    """Each call takes time. A device that another engine holds is out of memory."""

    are_dead = False

    def __init__(self, devices, holders):
        self.devices, self.holders = devices, holders
        self.level, self.is_paused, self.running = None, False, set()
        #: The error of each kind of call that is to fail, and the calls that were made.
        self.faults, self.calls = {}, []
        self.collisions = self.version = self.on_disk = 0
        self._map()

    async def look(self, *, asks_workers=False):
        await asyncio.sleep(0.001)
        is_asleep = self.level is not None
        rank = {"ok": True, "level": self.level, "mapped": not is_asleep, "last": None}
        rank |= {"refusal": None, "models": {"target": {"state": "valid", "bytes": 1}}}
        rank["models"]["target"] |= {"checkpoint": "/model", "digest": str(self.version)}
        sighting = {"is_paused": self.is_paused, "is_draining": False, "has_requests": False}
        sighting["has_half_answers"] = False
        return View([sighting | {"tags": ["kv_cache", "weights"] * is_asleep, "ranks": [rank]}])

    def check_can_sleep(self):
        pass

    async def sleep(self, level, mode):
        self.is_paused = True
        for request in self.running if mode == "abort" else ():
            request.cancel()
        if self.running:
            await asyncio.wait(self.running)
        await self._call(f"sleep {level}", 0.2 * bool(level))
        if level:
            self.level = self.level or level
            self.unmap()

    async def wake_weights(self):
        self.is_paused, self.level = True, self.level or 2
        self._map()
        await self._call("wake_weights", 1)
        self.level = None

    async def wake(self):
        self._map()
        await self._call("wake", 1 if self.level else 0)
        self.level, self.is_paused = None, False
        return {"ok": True}

    async def prefetch(self):
        return await self._call("prefetch", 0.01)

    async def check_reload(self):
        await self._call("check_reload", 0.1)
        return "/model"

    async def reload(self, place):
        assert self.is_paused and not self.running
        self._map()
        self.level = None
        await self._call("reload", 1)
        self.version = self.on_disk
        return {"ok": True}

    async def generate(self, seconds):
        """Returns the version of the weights, or "abort"."""
        assert self.level is None and all(self.holders[d] is self for d in self.devices)
        request = asyncio.ensure_future(asyncio.sleep(seconds, self.version))
        self.running.add(request)
        try:
            await asyncio.wait([request])
        finally:
            self.running.discard(request)
        return "abort" if request.cancelled() else request.result()

    def unmap(self):
        for device in self.devices:
            if self.holders.get(device) is self:
                del self.holders[device]

    def _map(self):
        for device in self.devices:
            if self.holders.setdefault(device, self) is not self:
                self.collisions += 1
                raise WakeError(f"OutOfMemoryError: device {device} is out of memory.")

    async def _call(self, name, seconds):
        self.calls.append(name)
        await asyncio.sleep(seconds)
        if name in self.faults:
            fault = self.faults[name]
            raise fault if isinstance(fault, WakeError) else WakeError(fault)
        return {"ok": True}


class Server:
    @classmethod
    async def start(cls, folder: Path, name, devices="0", holders=None, poll=0.01, **options):
        self, options = cls(), Options.parse(options)
        self.turn = Turn(folder, name, name, devices) if options.take_turns else None
        if self.turn:
            self.turn.join(is_starting=True)
            while any(self.turn.ahead()):
                await asyncio.sleep(poll)
        self.engines = Engines(devices, {} if holders is None else holders)
        view = await self.engines.look()
        self.control = Control(self.engines, options, Place(self.turn, poll), view)
        self.keeper = Keeper(self.control, name)
        self.keeper.start()
        return self

    @property
    def state(self):
        return self.control.state.value

    async def request(self, seconds=0.1, effect=Effect.INFERENCE):
        """Returns what the engine gave, or the refusal."""
        try:
            leave = await self.keeper.enter(effect)
        except Refused as refused:
            return refused
        try:
            return await self.engines.generate(seconds)
        finally:
            await leave(True)

    async def call_vllm(self, effect, action):
        """Makes an operator's call on one of vLLM's own routes."""
        leave = await self.keeper.enter(effect)
        try:
            await action()
        except WakeError:
            return await leave(False)
        return await leave(True)

    def kill(self):
        """Leaves its ticket in the folder, unlocked."""
        self.engines.are_dead = True
        for task in self.keeper._tasks:
            task.cancel()
        self.turn.leave = self.turn.join = lambda: None
        self.engines.devices, devices = (), self.engines.devices
        for device in devices:
            if self.engines.holders.get(device) is self.engines:
                del self.engines.holders[device]
        self.turn._lock.close()
