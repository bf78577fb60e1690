"""How each event and each action changes a server's status. Nothing here has a side effect."""

from dataclasses import dataclass, replace

from fastreload.server import actions as do
from fastreload.server.actions import Action, Cause
from fastreload.server.calls import Call, Kind, Reason, Weights
from fastreload.server.engines import EngineStatus, MixedWeights, OutOfMemory
from fastreload.server.status import Fault, Place, Status, Wanted
from fastreload.turns.turn import Queue


@dataclass(frozen=True)
class Left:
    """A call has ended, or its client has hung up while it waited."""

    id: str


@dataclass(frozen=True)
class Done:
    """The call on the engines has ended, and this is what they then said."""

    engines: EngineStatus
    error: Exception | None = None
    #: Those of the files that a load has read, which may have been saved again since their check.
    settings: str | None = None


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
            calls = (status.waiting, status.requests, status.controls)
            waiting, requests, controls = (_without(each, {event.id}) for each in calls)
            is_stale = status.is_stale or len(controls) < len(status.controls)
            status = replace(status, waiting=waiting, requests=requests, controls=controls)
            return replace(status, is_stale=is_stale, used_at=now)
        case Polled(queue):
            has_come = status.place is Place.WAITING and queue.is_holding
            return replace(
                status,
                queue=queue,
                polled_at=now,
                place=Place.HOLDING if has_come else status.place,
                has_ended=status.has_ended or event.has_ended,
                progress_at=now if event.has_progress else status.progress_at,
                blocking_since=status.blocking_since if queue.is_wanted else None,
            )
        case Done():
            return _after_engine_call(status, event, now)


def after_action(status: Status, action: Action, now: float) -> Status:
    """Return the status once the owner has begun the action."""
    match action:
        case do.Admit(calls):
            return replace(
                _forgetting(status, calls),
                requests=(*status.requests, *(c for c in calls if c.kind is Kind.REQUEST)),
                controls=(*status.controls, *(c for c in calls if c.kind is Kind.CONTROL)),
                used_at=now,
            )
        case do.Refuse(calls, Reason.TIMEOUT):
            return _keeping_places(_forgetting(status, calls), calls)
        case do.Refuse(calls):
            return _forgetting(status, calls)
        case do.Reply(order):
            return _forgetting(status, (order,))
        case do.Poll(wants_turn=True):
            place = Place.WAITING if status.place is Place.OUT else status.place
            return replace(status, polled_at=None, place=place)
        case do.Poll():
            # For its next caller, a sleeper is to show anew that its workers answer.
            prefetched = status.prefetched if status.waiting or status.orders else None
            return replace(status, polled_at=None, place=Place.OUT, prefetched=prefetched)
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


def _forgetting(status: Status, calls: tuple[Call, ...]) -> Status:
    ids = {call.id for call in calls}
    if status.orders and status.orders[0].id in ids:
        status = replace(status, is_order_done=False, aborted_at=None)
    return replace(
        status, waiting=_without(status.waiting, ids), orders=_without(status.orders, ids)
    )


def _keeping_places(status: Status, timed_out: tuple[Call, ...]) -> Status:
    """Leave one stand-in for each set of weights whose requests have timed out."""
    kept = {call.weights for call in status.waiting if call.kind is Kind.RETRY}
    new = {call.weights: call for call in timed_out if call.weights not in kept}
    retries = [replace(call, kind=Kind.RETRY, id=f"{call.id}, again") for call in new.values()]
    waiting = sorted([*status.waiting, *retries], key=lambda call: call.arrived)
    return replace(status, waiting=tuple(waiting))


def _after_engine_call(before: Status, done: Done, now: float) -> Status:
    action, engines, was = before.doing, done.engines, before.engines
    used_at = now if engines.has_requests else before.used_at
    status = replace(before, doing=None, engines=engines, progress_at=now, used_at=used_at)
    if isinstance(action, do.Load) and action.weights and done.settings:
        action = replace(action, weights=replace(action.weights, settings=done.settings))
    if isinstance(action, do.Change):
        status = _after_change(status, action, done.error, now)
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


def _after_change(status: Status, action: do.Change, error: Exception | None, now: float) -> Status:
    """After a failure, what is wanted mostly stays, and later actions put the engines back."""
    order = action.order
    if isinstance(action, do.Sleep) or (order and order.kind is Kind.SLEEP):
        status = _after_sleep(status, action, error, now)
    elif isinstance(action, do.Load):
        status = _after_load(status, action, error, now)
    else:
        status = _after_wake(status, action, error, now)
    if status.engines.is_off_device and status.place is Place.HOLDING:
        status = replace(status, place=Place.LEAVING)
    if not order or order != status.order:
        return status
    if isinstance(error, OutOfMemory) and order.kind is not Kind.SLEEP:
        # It is tried again, unless the memory that it has taken must stay as it is.
        return replace(status, is_order_done=status.wanted is Wanted.LEFT_TO_OPERATOR)
    is_wake_to_come = not error and isinstance(action, do.Load) and order.kind is Kind.WAKE
    return replace(status, is_order_done=not is_wake_to_come)


def _after_sleep(status: Status, action: do.Change, error: Exception | None, now: float) -> Status:
    order = action.order
    if error and isinstance(action, do.Sleep) and not order:
        since = status.blocking_since
        since = now if since is None and action.may_fall_back else since
        status = replace(status, sleep_failed_at=now, blocking_since=since)
        return _wanting(status, Wanted.SERVING)
    if error:
        return status
    if status.fault and (order if status.fault.may_pass else status.options.has_models):
        # Neither a lack of memory that nobody now waits on, nor one name's fault, is the server's.
        status = replace(status, fault=None)
    if not order:
        return _wanting(status, Wanted.ASLEEP_UNTIL_REQUEST)
    until_request = replace(status, wanted=Wanted.ASLEEP_UNTIL_REQUEST)
    return until_request if order.until_request else _following_operator(status)


def _after_wake(status: Status, action: do.Change, error: Exception | None, now: float) -> Status:
    """vLLM's own route may have woken a part of the memory, or none, and tells us no cause."""
    engines, is_vllms = status.engines, isinstance(action, do.Forward)
    if not error:
        return status if engines.is_off_device else _following_operator(status)
    if status.is_serving or (is_vllms and not engines.failure):
        return status
    text = str(engines.failure if is_vllms else error)
    status = _with_fault(status, type(error), text, status.live, now)
    if status.options.has_models and not isinstance(error, OutOfMemory):
        return replace(status, live=None)
    return _giving_back(status)


def _after_load(status: Status, action: do.Load, error: Exception | None, now: float) -> Status:
    if not error:
        was_failed = status.wanted is Wanted.LEFT_TO_OPERATOR and status.fault
        status = replace(status, live=action.weights, fault=None)
        return (
            replace(status, wanted=Wanted.SERVING)
            if was_failed
            else _wanting(status, Wanted.SERVING)
        )
    has_models, is_mixed = status.options.has_models, isinstance(error, MixedWeights)
    if not (has_models or is_mixed or isinstance(error, OutOfMemory)):
        # Either the old weights are whole, or the wake that follows says that they are not.
        return status
    status = _with_fault(status, type(error), str(error), action.weights, now)
    if status.is_serving:
        return status
    # Among many checkpoints, the next request simply loads its own.
    status = replace(status, live=None) if has_models or is_mixed else status
    return status if has_models and not isinstance(error, OutOfMemory) else _giving_back(status)


def _with_fault(
    status: Status, kind: type[Exception], text: str, weights: Weights | None, now: float
) -> Status:
    count = status.fault.count + 1 if status.fault else 1
    return replace(status, fault=Fault(kind, text, weights, now, count))


def _giving_back(status: Status) -> Status:
    """A server that cannot serve frees the device, if it is one that sleeps by itself."""
    if status.options.is_automatic:
        return _wanting(status, Wanted.ASLEEP_UNTIL_REQUEST)
    return replace(status, wanted=Wanted.LEFT_TO_OPERATOR)


def _wanting(status: Status, wanted: Wanted) -> Status:
    """What the server wants by itself never overrides an operator."""
    return status if status.is_held else replace(status, wanted=wanted)


def _following_operator(status: Status) -> Status:
    """Take what a call has made of the engines for what is wanted."""
    if status.is_serving:
        return replace(status, wanted=Wanted.SERVING, fault=None if status.live else status.fault)
    is_asleep = status.engines.is_off_device
    wanted = Wanted.ASLEEP_UNTIL_OPERATOR if is_asleep else Wanted.LEFT_TO_OPERATOR
    return replace(status, wanted=wanted)
