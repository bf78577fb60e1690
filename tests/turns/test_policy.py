"""The policy alone, over every short sequence of events, in a world that is a value too."""

from dataclasses import replace
from typing import NamedTuple

import pytest
from fastreload import WakeError
from fastreload.options import Options
from fastreload.server import actions as do
from fastreload.server.calls import Call, Kind, Weights
from fastreload.server.engines import EngineStatus, OutOfMemory, State
from fastreload.server.events import Done, Left, Polled, after_action, after_event
from fastreload.server.policy import next_action
from fastreload.server.status import Place, Status
from fastreload.turns.turn import Queue

A, B = Weights("a", "a"), Weights("b", "b")
SERVING, PAUSED = EngineStatus(State.SERVING), EngineStatus(State.PAUSED)
HALF_AWAKE = EngineStatus(State.ASLEEP, frozenset({"kv_cache"}))
ASLEEP = EngineStatus(State.ASLEEP, frozenset({"kv_cache", "weights"}), is_off_device=True)


class World(NamedTuple):
    status: Status
    engines: EngineStatus = SERVING
    weights: Weights | None = A
    #: The tickets in their order. The first has the device.
    queue: tuple[str, ...] = ("server",)
    now: float = 0.0

    def hear(self, event):
        """Tells the policy, and begins all that it then chooses. Polls take no time."""
        world = self._replace(status=after_event(self.status, event, self.now)) if event else self
        for _ in range(50):
            if not (action := next_action(world.status, world.now)):
                world.check()
                return world
            world = world.begin(action)
        raise AssertionError(f"It never rests: {action}")

    def begin(self, action):
        status, queue = after_action(self.status, action, self.now), self.queue
        if isinstance(action, do.Poll):
            others = tuple(each for each in queue if each != "server")
            queue = (
                (queue if "server" in queue else (*queue, "server"))
                if action.wants_turn
                else others
            )
            seen = Queue(is_holding=queue[:1] == ("server",), is_wanted=bool(others))
            status = after_event(status, Polled(seen), self.now)
        if isinstance(action, do.Sleep | do.Load):
            assert not status.requests, "A request would be cut in two."
        return self._replace(status=status, queue=queue)

    def check(self):
        for request in self.status.requests:
            assert self.weights and request.weights in (None, self.weights), "Wrong weights."
        if self.engines != ASLEEP or isinstance(self.status.doing, do.Wake | do.Load):
            assert self.queue[0] == "server", "It uses the device out of turn."

    def finish(self, error=None):
        """Ends the call on the engines. One that fails leaves them at their worst."""
        action, engines, weights = self.status.doing, self.engines, self.weights
        if not action:
            return self
        if isinstance(action, do.Abort) and engines == SERVING:
            engines = PAUSED
        elif isinstance(action, do.Sleep):
            engines = PAUSED if error and engines == SERVING else engines if error else ASLEEP
        elif isinstance(action, do.Wake):
            error = error or (None if weights else WakeError("The weights are damaged."))
            engines = (HALF_AWAKE if engines.tags else engines) if error else SERVING
        elif isinstance(action, do.Load):
            engines = HALF_AWAKE if engines.tags else PAUSED
            weights = (
                weights if isinstance(error, OutOfMemory) else None if error else action.weights
            )
        world = self._replace(engines=engines, weights=weights)
        if isinstance(action, do.Abort):
            for request in self.status.requests:
                world = world._replace(status=after_event(world.status, Left(request.id), self.now))
        return world.hear(Done(engines, error if isinstance(action, do.Change) else None))

    def call(self, kind, **fields):
        status = self.status
        taken = {c.id[0] for c in (*status.waiting, *status.requests, *status.orders)}
        return self.hear(Call(kind, id=min(set("0123456789") - taken), **fields))

    def end(self, calls):
        return self.hear(Left(calls[0].id)) if calls else self

    def later(self, seconds, queue=None):
        return self._replace(
            now=self.now + seconds, queue=self.queue if queue is None else queue
        ).hear(None)

    def rival(self):
        """It joins the queue, or leaves it."""
        without = tuple(each for each in self.queue if each != "rival")
        return self.later(1, without if "rival" in self.queue else (*without, "rival"))


def steps(world, names):
    yield from (world.call(Kind.REQUEST, weights=each) for each in names)
    yield world.call(Kind.SLEEP)
    yield world.call(Kind.WAKE, weights=A)
    yield world.call(Kind.RELOAD, weights=names[-1] or B, mode="abort")
    yield from (world.end(world.status.requests), world.end(world.status.waiting))
    yield from (
        world.finish(),
        world.finish(WakeError("It failed.")),
        world.finish(OutOfMemory("")),
    )
    yield from (world.rival(), world.later(11))


def assert_all_get_the_device(world):
    """With no further fault or call, every call is answered and the rival has its turn."""
    for _ in range(60):
        status = world.status
        if not (status.waiting or status.requests or status.orders or "rival" in world.queue):
            return
        if world.queue[:1] == ("rival",):
            world = world.rival()
        elif status.doing:
            world = world.finish()
        else:
            world = world.end(status.requests) if status.requests else world.later(2)
    raise AssertionError(f"Somebody waits for good: {world}")


@pytest.mark.parametrize("is_asleep", [False, True])
@pytest.mark.parametrize("models", [{}, {"models_dir": "runs"}], ids=["one model", "many"])
def test_no_request_gets_the_wrong_weights_and_nobody_waits_for_good(is_asleep, models):
    # No call times out, so each must have been served or told of a failure.
    options = Options.parse({"take_turns": True, "wait_seconds": 1e6} | models)
    first = World(Status(options, SERVING, A)).hear(None)
    if is_asleep:
        first = first.rival().finish().finish().rival()
        assert (first.engines, first.status.place) == (ASLEEP, Place.OUT)
    seen = latest = {first}
    for _ in range(5):
        latest = {
            new for world in latest for new in steps(world, [A, B] if models else [None])
        } - seen
        seen = seen | latest
    assert len(seen) > 2000
    for world in seen:
        assert_all_get_the_device(world)


def test_the_policy_changes_nothing_and_answers_the_same_twice():
    status = Status(Options.parse({"idle_seconds": 1}), SERVING, A, place=Place.OUT, polled_at=2.0)
    before = replace(status)
    assert next_action(status, 2.0) == next_action(status, 2.0) == do.Sleep(do.Cause.IDLE)
    assert status == before
