"""The part of the policy that lets calls in or refuses them. It changes nothing."""

from collections.abc import Iterable, Iterator

from fastreload.server import actions as do
from fastreload.server.calls import Call, Kind, Reason
from fastreload.server.status import NEVER, Place, Status

#: An abort waits this long for requests to end. An open WebSocket never would.
ABORT_SECONDS = 5.0


def admission(status: Status, now: float) -> do.Admit | None:
    if (
        not status.waiting
        or isinstance(status.doing, do.Change | do.Abort)
        or status.why_broken(now)
    ):
        return None
    is_open, is_closing = status.is_serving and not status.orders, status.closing(now)
    is_unused = not (status.is_serving or (status.options.is_automatic and status.live))
    # A pause may have come to end the very requests that a drain is waiting for.
    takes_control = status.is_held or is_unused or (status.is_serving and status.requests)

    def may_enter(call: Call) -> bool:
        is_in_time = is_open and (not is_closing or call.arrived <= status.ready_at)
        if call.kind is Kind.CONTROL:
            return bool(is_in_time or takes_control)
        return bool(
            is_in_time and status.is_known and status.live and call.weights in (None, status.live)
        )

    calls = tuple(filter(may_enter, status.waiting))
    return do.Admit(calls) if calls else None


def refusal(status: Status, now: float) -> do.Refuse | None:
    for found, reason, text in _refusals(status, now) if status.waiting or status.orders else ():
        if calls := tuple(found):
            return do.Refuse(calls, reason, text)
    return None


def _refusals(status: Status, now: float) -> Iterator[tuple[Iterable[Call], Reason, str]]:
    """Yield each cause for which calls are refused now, with those calls. There may be none."""
    waiting, options, fault, queue = status.waiting, status.options, status.fault, status.queue
    order = None if isinstance(status.doing, do.Change) else status.order
    if why := status.why_broken(now):
        yield (*waiting, *status.orders), Reason.FAILED, f"The server cannot serve: {why}"
    is_reloading = status.orders and status.orders[0].kind is Kind.RELOAD
    if fault and not (status.live or options.has_models or is_reloading):
        wakes = [order] if order and order.kind is Kind.WAKE else []
        requests = [call for call in waiting if call.kind is not Kind.CONTROL]
        yield (*requests, *wakes), Reason.FAILED, f"The server cannot serve: {fault.text}"
    if order and (why := _why_order_ends(status, order, now)):
        yield [order], Reason.FAILED, why
    if not (options.is_automatic and waiting):
        return

    if fault and not fault.may_pass:
        tried = (c for c in waiting if c.arrived <= fault.at and c.weights in (None, fault.weights))
        yield tried, Reason.FAILED, f"The model could not be loaded: {fault.text}"
    if status.is_held and status.is_known and not status.orders:
        text = "An operator has put the server to sleep or paused it, and must wake it."
        why = status.why_unhealthy(now)
        yield waiting, Reason.OPERATOR, f"The server cannot serve: {why}" if why else text
    real, why = [call for call in waiting if call.kind is not Kind.RETRY], _why_waiting(status, now)
    text = f"{options.max_waiting} requests are already waiting for the model. {why}"
    yield real[options.max_waiting :], Reason.FULL, text
    # What the queue said before a call came may be out of date.
    polled = [c for c in waiting if c.arrived < (status.polled_at or NEVER) and not status.has_turn]
    if queue.problem:
        yield polled, Reason.FAILED, f"The server cannot wake: {queue.problem}"
    if (queue.job_seconds or NEVER) >= options.wait_seconds:
        text = f"The device has been busy for {queue.job_seconds:.0f} s. {why}"
        yield (call for call in polled if call.kind is not Kind.RETRY), Reason.TIMEOUT, text
    late = (call for call in real if now >= call.arrived + options.wait_seconds)
    yield late, Reason.TIMEOUT, f"The model was not ready within {options.wait_seconds:g} s. {why}"


def _why_order_ends(status: Status, order: Call, now: float) -> str | None:
    """Say why the order that is next will not be carried out."""
    if order.kind is Kind.RELOAD and status.requests and status.is_stopped:
        has_aborted = now >= (status.aborted_at or now) + ABORT_SECONDS
        if not status.is_aborting or (has_aborted and status.changes_name(order)):
            return (
                "Requests have been stopped half way, and new weights would finish their answers; "
                'let the server resume first, or use mode "abort".'
            )
    is_queued = status.place is Place.WAITING and status.polled_at is not None
    is_waiting = is_queued or status.is_pausing(now) or status.is_slow(now)
    if not (is_waiting and status.needs_device_for(order)):
        return None
    if is_queued and status.queue.problem:
        return f"The server cannot wake: {status.queue.problem}"
    if order.kind is not Kind.SLEEP and any(each.kind is Kind.SLEEP for each in status.orders):
        return f"A later sleep withdrew the call. {_why_waiting(status, now)}"
    if now >= order.arrived + status.options.wait_seconds:
        return f"The call has ended, since wait_seconds ran out. {_why_waiting(status, now)}"
    return None


def _why_waiting(status: Status, now: float) -> str:
    if status.fault and status.fault.may_pass:
        return f"Its last wake failed: {status.fault.text}"
    if status.queue.first and not status.has_turn:
        return f"It is waiting for its turn on the device, behind {status.queue.first}."
    if status.is_slow(now) and not isinstance(status.doing, do.Change):
        return "Its engine does not answer."
    return f"The server is {status.state(now)[0].value}."
