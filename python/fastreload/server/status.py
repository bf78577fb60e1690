"""All that decides what a server does, as one value, and how each event changes it.

Nothing here has a side effect or reads a clock. Only the task in `owner.py` keeps the results.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from fastreload.options import Options
from fastreload.server import actions as do
from fastreload.server.actions import Action, Cause
from fastreload.server.calls import Call, Kind, Reason, Weights
from fastreload.server.engines import EngineStatus, MixedWeights, OutOfMemory, State
from fastreload.turns.turn import Queue

NEVER = float("-inf")


class Wanted(Enum):
    """What the server should be doing, and on whose order."""

    SERVING = auto()
    ASLEEP_UNTIL_REQUEST = auto()
    ASLEEP_UNTIL_OPERATOR = auto()
    #: It is paused or half awake, and may hold frozen requests or a trainer's writes.
    LEFT_TO_OPERATOR = auto()


class Place(Enum):
    """Where the server is in the queue for its devices."""

    OUT = "out"
    WAITING = "waiting"
    HOLDING = "holding"
    #: It has freed the devices, and must leave the queue before it may use them again.
    LEAVING = "leaving"


@dataclass(frozen=True)
class Fault:
    """Why the last wake or load failed."""

    kind: type[Exception]
    text: str
    weights: Weights | None
    at: float
    #: How many have failed in a row.
    count: int = 1

    @property
    def may_pass(self) -> bool:
        """Whether another process has the memory, and may give it up."""
        return self.kind is OutOfMemory


@dataclass(frozen=True)
class Status:
    """What is wanted of a server, and what its engines and the queue last said."""

    options: Options = field(compare=False)
    engines: EngineStatus
    #: The weights that the engines have or will wake with. `None` after a load that went wrong.
    live: Weights | None
    wanted: Wanted = Wanted.SERVING
    cause: Cause = Cause.START

    #: Calls in order of arrival: those that are yet to be let in, and those that have been.
    waiting: tuple[Call, ...] = ()
    running: tuple[Call, ...] = ()
    #: The first order is being carried out. Once it is done, it only awaits its reply.
    orders: tuple[Call, ...] = ()
    is_order_done: bool = False

    #: The call on the engines that is in progress, and when it began or last read or wrote a file.
    doing: do.EngineAction | None = None
    progress_at: float = 0.0
    #: Whether one of vLLM's routes may have changed the engines since they were last asked.
    is_stale: bool = False
    prefetched: do.Prefetch | None = None
    fault: Fault | None = None
    has_ended: bool = False

    #: A server starts up in its first turn.
    place: Place = Place.HOLDING
    queue: Queue = Queue(is_holding=True)  # noqa: RUF009 (it is immutable)
    #: When the last poll began, or `None` while one is in progress.
    polled_at: float | None = NEVER

    #: When the last request ended, and when the live weights began to serve.
    used_at: float = 0.0
    ready_at: float = 0.0
    #: When it first served in this turn, and when it first aborted for this order.
    turn_at: float | None = 0.0
    aborted_at: float | None = None
    #: When a sleep that nobody ordered last failed, and since when such failures keep others out.
    sleep_failed_at: float = NEVER
    blocking_since: float | None = None

    @property
    def is_serving(self) -> bool:
        return self.engines.state is State.SERVING

    @property
    def is_held(self) -> bool:
        """Whether it is for an operator, and not a request, to make the server serve."""
        return self.wanted in (Wanted.ASLEEP_UNTIL_OPERATOR, Wanted.LEFT_TO_OPERATOR)

    @property
    def is_stopped(self) -> bool:
        """Whether requests in flight are frozen, and would not end by themselves."""
        return self.is_held or self.engines.is_off_device

    @property
    def has_turn(self) -> bool:
        return self.place is Place.HOLDING or not self.options.take_turns

    @property
    def requests(self) -> tuple[Call, ...]:
        """Those in flight."""
        return tuple(call for call in self.running if call.kind is Kind.REQUEST)


@dataclass(frozen=True)
class Left:
    """A call has ended, or its client has hung up while it waited."""

    id: str


@dataclass(frozen=True)
class Done:
    """The call on the engines has ended, and this is what they then said."""

    engines: EngineStatus
    error: Exception | None = None


@dataclass(frozen=True)
class Polled:
    """A poll has ended. The engines' processes may have ended, or have used the disk."""

    queue: Queue
    has_ended: bool = False
    has_progress: bool = False


Event = Call | Left | Done | Polled


def after_event(status: Status, event: Event, now: float) -> Status:
    """Return the status once the owner has heard of the event."""
    match event:
        case Call() if event.is_order:
            return replace(status, orders=(*status.orders, replace(event, arrived=now)))
        case Call():
            return replace(status, waiting=(*status.waiting, replace(event, arrived=now)))
        case Left():
            ended = [call for call in status.running if call.id == event.id]
            return replace(
                status,
                waiting=_without(status.waiting, {event.id}),
                running=_without(status.running, {event.id}),
                used_at=now if ended else status.used_at,
                is_stale=status.is_stale or any(call.kind is Kind.CONTROL for call in ended),
            )
        case Polled():
            return _after_poll(status, event, now)
        case Done():
            return _after_engine_call(status, event, now)


def after_action(status: Status, action: Action, now: float) -> Status:
    """Return the status once the owner has begun the action."""
    match action:
        case do.Admit(calls):
            running = (*status.running, *(call for call in calls if call.kind is not Kind.RETRY))
            waiting = _without(status.waiting, {call.id for call in calls})
            return replace(status, waiting=waiting, running=running)
        case do.Refuse(calls, reason):
            status = _forgetting(status, {call.id for call in calls})
            return _keeping_places(status, calls) if reason is Reason.TIMEOUT else status
        case do.Reply(order):
            return _forgetting(status, {order.id})
        case do.Poll(wants_turn):
            return _polling(status, wants_turn)
        case do.Kill():
            return replace(status, has_ended=True)
    status = replace(status, doing=action, progress_at=now)
    match action:
        case do.Look():
            return replace(status, is_stale=False)
        case do.Prefetch():
            return replace(status, prefetched=action)
        case do.Abort():
            return replace(status, aborted_at=status.aborted_at or now)
    return replace(status, cause=action.cause, prefetched=None)


def _without(calls: tuple[Call, ...], ids: set[str]) -> tuple[Call, ...]:
    return tuple(call for call in calls if call.id not in ids)


def _forgetting(status: Status, ids: set[str]) -> Status:
    if status.orders and status.orders[0].id in ids:
        status = replace(status, is_order_done=False, aborted_at=None)
    orders = _without(status.orders, ids)
    return replace(status, waiting=_without(status.waiting, ids), orders=orders)


def _keeping_places(status: Status, timed_out: tuple[Call, ...]) -> Status:
    """Leave one stand-in for each set of weights whose requests have timed out."""
    kept = {call.weights: call for call in status.waiting if call.kind is Kind.RETRY}
    new = {c.weights: c for c in timed_out if not (c.is_order or c.weights in kept)}
    retries = [replace(call, kind=Kind.RETRY, id=f"{call.id}, again") for call in new.values()]
    waiting = sorted([*status.waiting, *retries], key=lambda call: call.arrived)
    return replace(status, waiting=tuple(waiting))


def _polling(status: Status, wants_turn: bool) -> Status:
    if wants_turn:
        place = Place.WAITING if status.place is Place.OUT else status.place
        return replace(status, polled_at=None, place=place)
    # Before its next turn, a sleeper is to show anew that its workers answer.
    prefetched = None if status.engines.is_off_device else status.prefetched
    return replace(status, polled_at=None, place=Place.OUT, prefetched=prefetched)


def _after_poll(status: Status, event: Polled, now: float) -> Status:
    has_come = status.place is Place.WAITING and event.queue.is_holding
    return replace(
        status,
        queue=event.queue,
        polled_at=now,
        place=Place.HOLDING if has_come else status.place,
        has_ended=status.has_ended or event.has_ended,
        progress_at=now if event.has_progress else status.progress_at,
        blocking_since=status.blocking_since if event.queue.is_wanted else None,
    )


def _after_engine_call(before: Status, done: Done, now: float) -> Status:
    action, engines, was = before.doing, done.engines, before.engines
    status = replace(before, doing=None, engines=engines, progress_at=now)
    if isinstance(action, do.Change):
        status = _failed(status, action, done.error, now) if done.error else _done(status, action)
        if engines.is_off_device and status.place is Place.HOLDING:
            status = replace(status, place=Place.LEAVING)
        if action.order in status.orders and _ends_order(status, action, done.error):
            status = replace(status, is_order_done=True)
    elif action != do.Abort() and (engines.state, engines.tags) != (was.state, was.tags):
        status = _following_operator(replace(status, cause=Cause.OPERATOR))
    if engines.is_off_device:
        return replace(status, turn_at=None, blocking_since=None)
    if status.is_serving and not before.is_serving:
        turn_at = now if status.turn_at is None else status.turn_at
        # An operator's pause and resume is no new start, or it could put off every other model.
        ready_at = now if isinstance(action, do.Change) else status.ready_at
        return replace(status, used_at=now, ready_at=ready_at, turn_at=turn_at)
    return status


def _ends_order(status: Status, action: do.Change, error: Exception | None) -> bool:
    assert action.order
    if isinstance(error, OutOfMemory) and isinstance(action, do.Wake | do.Load):
        # It is tried again, unless the memory that it took must stay as it is.
        return status.wanted is Wanted.LEFT_TO_OPERATOR
    return bool(error) or action.order.kind is Kind.RELOAD or not isinstance(action, do.Load)


def _following_operator(status: Status) -> Status:
    """Take what one of vLLM's own routes has made of the engines for what is wanted."""
    if status.is_serving:
        return replace(status, wanted=Wanted.SERVING, fault=None if status.live else status.fault)
    is_asleep = status.engines.is_off_device
    wanted = Wanted.ASLEEP_UNTIL_OPERATOR if is_asleep else Wanted.LEFT_TO_OPERATOR
    return replace(status, wanted=wanted)


def _done(status: Status, action: do.Change) -> Status:
    wanted = status.wanted
    match action:
        case do.Wake():
            return replace(status, wanted=Wanted.SERVING, fault=None)
        case do.Load():
            was_failed = wanted is Wanted.LEFT_TO_OPERATOR and status.fault
            wanted = wanted if status.is_held and not was_failed else Wanted.SERVING
            return replace(status, live=action.weights, wanted=wanted, fault=None)
        case do.Sleep(order=None):
            return replace(status, wanted=wanted if status.is_held else Wanted.ASLEEP_UNTIL_REQUEST)
    if status.engines.is_off_device and status.live:
        status = replace(status, fault=None)
    if action.order and action.order.until_request:
        return replace(status, wanted=Wanted.ASLEEP_UNTIL_REQUEST)
    return _following_operator(status)


def _failed(status: Status, action: do.Change, error: Exception, now: float) -> Status:
    """What is wanted mostly stays, so that the next actions put the engines back as they were."""
    if isinstance(action, do.Sleep) and not action.order:
        since = status.blocking_since
        return replace(
            status,
            wanted=status.wanted if status.is_held else Wanted.SERVING,
            sleep_failed_at=now,
            blocking_since=now if since is None and action.may_fall_back else since,
        )
    if action.order and action.order.kind is Kind.SLEEP:
        return status
    if status.is_serving or (isinstance(action, do.Forward) and not status.engines.failure):
        return status

    has_models, is_load = status.options.has_models, isinstance(action, do.Load)
    if is_load and not (has_models or isinstance(error, MixedWeights | OutOfMemory)):
        # Either the old weights are whole, or the wake that follows says that they are not.
        return status
    weights = action.weights if isinstance(action, do.Load) else status.live
    text = (isinstance(action, do.Forward) and status.engines.failure) or str(error)
    fault = Fault(type(error), text, weights, now, status.fault.count + 1 if status.fault else 1)
    status = replace(status, fault=fault)
    if isinstance(error, MixedWeights) or (has_models and (is_load or not fault.may_pass)):
        status = replace(status, live=None)
    if not status.options.is_automatic:
        return replace(status, wanted=Wanted.LEFT_TO_OPERATOR)
    is_one_names = has_models and not fault.may_pass
    if is_one_names or (status.is_held and is_load) or status.wanted is Wanted.LEFT_TO_OPERATOR:
        return status
    return replace(status, wanted=Wanted.ASLEEP_UNTIL_REQUEST)
