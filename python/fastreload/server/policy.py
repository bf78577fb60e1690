"""Chooses what a server does next. It reads a `Status` and the time, and changes nothing."""

from collections.abc import Iterable

from fastreload.server import actions as do
from fastreload.server.actions import Action, Cause
from fastreload.server.calls import Call, Kind, Reason, Weights
from fastreload.server.engines import State
from fastreload.server.status import Place, Status, Wanted

#: A waiter looks at the queue this often. A holder looks less often, and a sleeper seldom.
POLL_SECONDS = 0.01
_IDLE_POLLS, _BUSY_POLLS, _LONGEST_POLL_SECONDS = 2, 20, 1.0
#: The engines are asked for their status at least this often.
_LOOK_SECONDS = 1.0
#: A sleeper whose engines take longer than this to answer stays out of the queue meanwhile.
ANSWER_SECONDS = 2.0
#: Engines that neither answer nor use the disk for `wait_seconds`, and at least so long, are stuck.
_LEAST_PATIENCE_SECONDS = 60.0
#: An abort waits this long for requests to end. An open WebSocket never would.
_ABORT_SECONDS = 5.0
#: The pause after a failure doubles from the first of these. It reaches the last only where a retry
#: is costly: one that would put another server to sleep, or an idle server's sleep.
_FIRST_PAUSE_SECONDS, _PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 4.0, 30.0

_HALF_ANSWERED = (
    "Requests have been stopped half way, and new weights would finish their answers; let the "
    'server resume first, or use mode "abort".'
)


def next_action(status: Status, now: float) -> Action | None:
    """Return `None` if there is nothing to do until the next event, or until time has passed."""
    if not status.has_ended and _keeps_others_out(status, now):
        return do.Kill()
    return (
        _admission(status, now)
        or _refusal(status, now)
        or _poll(status, now)
        or _engine_call(status, now)
    )


def poll_seconds(status: Status) -> float:
    """A busy holder could not yield at once anyway, and its requests need the processor."""
    if not status.options.take_turns or status.place is Place.OUT:
        return _LONGEST_POLL_SECONDS
    if status.place is Place.WAITING:
        return POLL_SECONDS
    is_busy = status.running or isinstance(status.doing, do.Change)
    return min(POLL_SECONDS * (_BUSY_POLLS if is_busy else _IDLE_POLLS), _LONGEST_POLL_SECONDS)


# What the server says of itself.


def state_of(status: Status, now: float) -> tuple[State, Cause]:
    """Return the state that reports give, and what has caused it."""
    doing, order = status.doing, _order_in_hand(status)
    if isinstance(doing, do.Change):
        is_sleep = isinstance(doing, do.Sleep) or (doing.order and doing.order.kind is Kind.SLEEP)
        if is_sleep and not status.engines.is_off_device:
            return State.FAILED if status.fault else State.DRAINING, doing.cause
        if not (is_sleep or status.engines.tags):
            return (
                status.engines.state if isinstance(doing, do.Wake) else State.PAUSED
            ), doing.cause
        return (State.ASLEEP if is_sleep else State.WAKING), doing.cause
    if status.is_serving or doing == do.Abort():
        if order and order.kind is not Kind.WAKE:
            return State.DRAINING, _cause_of(order)
        if status.running and (cause := _closing(status, now)):
            return State.DRAINING, cause
    if status.has_turn and status.engines.is_off_device and _needs_device(status, now):
        return State.WAKING, _cause_of(order) if order else Cause.REQUEST
    if not status.is_serving and (status.fault or is_broken(status, now)):
        return State.FAILED, status.cause
    return status.engines.state, status.cause


def failure(status: Status, now: float) -> str | None:
    """Say why no request can succeed until a person acts, or the server restarts."""
    fault = status.fault
    is_lasting = fault and not (fault.may_pass or status.options.has_models)
    return (
        is_broken(status, now)
        or (fault.text if fault and is_lasting else None)
        or (None if status.options.has_models else status.engines.failure)
        or (None if status.has_turn else status.queue.problem)
    )


def is_broken(status: Status, now: float) -> str | None:
    """Say why the engines can take no call."""
    if status.has_ended:
        return "Its engine has ended."
    if is_stuck(status, now):
        return f"Its engine is stuck: it has not answered for {now - status.progress_at:.0f} s."
    return None


def _why_waiting(status: Status, now: float) -> str:
    if status.fault and status.fault.may_pass:
        return f"Its last wake failed: {status.fault.text}"
    if status.queue.first and not status.has_turn:
        return f"It is waiting for its turn on the device, behind {status.queue.first}."
    if _is_slow(status, now):
        return "Its engine does not answer."
    return f"The server is {state_of(status, now)[0].value}."


# Callers.


def _admission(status: Status, now: float) -> Action | None:
    doing = status.doing
    if not status.waiting or isinstance(doing, do.Change | do.Abort) or is_broken(status, now):
        return None
    is_known = not (status.is_stale or doing == do.Look(is_needed=True))
    is_open = is_known and status.is_serving and status.live and not status.orders
    is_closing = _closing(status, now)
    # A pause may have come to end the very requests that a drain is waiting for.
    takes_control = status.is_serving or status.is_held
    takes_control |= not (status.options.is_automatic and status.live)

    def may_enter(call: Call) -> bool:
        if call.kind is Kind.CONTROL:
            return takes_control
        is_in_time = not is_closing or call.arrived <= status.ready_at
        return bool(is_open) and is_in_time and call.weights in (None, status.live)

    calls = tuple(filter(may_enter, status.waiting))
    return do.Admit(calls) if calls else None


def _closing(status: Status, now: float) -> Cause | None:
    """Say why no further requests are let in, if the device or other weights have waited enough."""
    seconds, turn_at = status.options.turn_seconds, status.turn_at
    is_over = turn_at is not None and now >= turn_at + seconds
    if is_over and status.queue.is_wanted and _may_try_sleep(status, now, _PAUSE_SECONDS):
        return Cause.TURN
    if now >= status.ready_at + seconds and _next_weights(status) != status.live:
        return Cause.SWITCH
    return None


def _refusal(status: Status, now: float) -> Action | None:
    if not (status.waiting or status.orders):
        return None
    refusals = (
        do.Refuse(tuple(calls), reason, text) for calls, reason, text in _refusals(status, now)
    )
    return next((refusal for refusal in refusals if refusal.calls), None)


def _refusals(status: Status, now: float) -> Iterable[tuple[Iterable[Call], Reason, str]]:
    """Yield each cause for which calls are refused now, with those calls. There may be none."""
    waiting, options, fault, queue = status.waiting, status.options, status.fault, status.queue
    order = None if isinstance(status.doing, do.Change) else _order_in_hand(status)
    if why := is_broken(status, now):
        yield (*waiting, *status.orders), Reason.FAILED, f"The server cannot serve: {why}"
    if fault and not (status.live or options.has_models) and not _is_reloading(status):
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
    if status.is_held and not (status.orders or status.is_stale or status.doing == do.Look(True)):
        text = "An operator has put the server to sleep or paused it, and must wake it."
        why = failure(status, now)
        yield waiting, Reason.OPERATOR, f"The server cannot serve: {why}" if why else text
    if queue.problem and not status.has_turn:
        yield waiting, Reason.FAILED, f"The server cannot wake: {queue.problem}"
    real, why = [call for call in waiting if call.kind is not Kind.RETRY], _why_waiting(status, now)
    text = f"{options.max_waiting} requests are already waiting for the model. {why}"
    yield real[options.max_waiting :], Reason.FULL, text
    if not status.has_turn and (queue.job_seconds or -1) >= options.wait_seconds:
        yield real, Reason.TIMEOUT, f"The device has been busy for {queue.job_seconds:.0f} s. {why}"
    late = (call for call in real if now >= call.arrived + options.wait_seconds)
    yield late, Reason.TIMEOUT, f"The model was not ready within {options.wait_seconds:g} s. {why}"


def _why_order_ends(status: Status, order: Call, now: float) -> str | None:
    """Say why the order that is next will not be carried out."""
    if order.kind is Kind.RELOAD and status.requests and status.is_stopped:
        has_aborted = now >= (status.aborted_at or now) + _ABORT_SECONDS
        if not _is_aborting(status) or (has_aborted and _is_switch(status, order)):
            return _HALF_ANSWERED
    is_queued = status.place is Place.WAITING and status.polled_at is not None
    if not (_needs_device_for(status, order) and (is_queued or _is_pausing(status, now))):
        return None
    if status.queue.problem:
        return f"The server cannot wake: {status.queue.problem}"
    if order.kind is not Kind.SLEEP and any(each.kind is Kind.SLEEP for each in status.orders):
        return f"A later sleep withdrew the call. {_why_waiting(status, now)}"
    if now >= order.arrived + status.options.wait_seconds:
        return f"The call has ended, since wait_seconds ran out. {_why_waiting(status, now)}"
    return None


# The queue.


def _poll(status: Status, now: float) -> Action | None:
    if status.polled_at is None:
        return None
    wants_turn = status.options.take_turns and _wants_turn(status, now)
    has_changed = wants_turn == (status.place is Place.OUT)
    is_due = now >= status.polled_at + poll_seconds(status)
    return do.Poll(wants_turn) if has_changed or is_due else None


def _wants_turn(status: Status, now: float) -> bool:
    if status.has_ended or status.place is Place.LEAVING:
        return False
    if not status.engines.is_off_device:
        return True
    if isinstance(status.doing, do.Change) and status.has_turn:
        return True
    return _needs_device(status, now) and not _is_slow(status, now)


def _needs_device(status: Status, now: float) -> bool:
    """Whether a server that is off the device has a reason to go back on."""
    if _is_pausing(status, now):
        return False
    if status.orders:
        order = _order_in_hand(status)
        return bool(order and _needs_device_for(status, order))
    is_asked = status.waiting or status.requests or status.wanted is Wanted.SERVING
    return bool(is_asked and not status.is_held and _next_weights(status))


def _needs_device_for(status: Status, order: Call) -> bool:
    # Only weights that are on the device can be saved, and their copy in host memory then freed.
    is_deeper = not order.is_vllms and order.level > status.engines.level
    return status.engines.is_off_device and (order.kind is not Kind.SLEEP or is_deeper)


def _is_pausing(status: Status, now: float) -> bool:
    """Whether it is too soon to try again what has failed. An operator's first try never is."""
    if not (fault := status.fault):
        return False
    if status.orders and status.orders[0].arrived > fault.at:
        return False
    if not fault.may_pass and (status.orders or status.options.has_models):
        return False
    most = _LONGEST_PAUSE_SECONDS if status.queue.is_wanted else _PAUSE_SECONDS
    is_new = status.place is Place.OUT
    return is_new and now < fault.at + min(
        _FIRST_PAUSE_SECONDS * 2 ** min(fault.count - 1, 10), most
    )


def _is_slow(status: Status, now: float) -> bool:
    return status.doing is not None and now >= status.progress_at + ANSWER_SECONDS


def is_stuck(status: Status, now: float) -> bool:
    """An operator's own call on a worker may take any time, and holds up all others meanwhile."""
    is_late = status.doing is not None and now >= status.progress_at + _patience(status)
    return is_late and len(status.requests) == len(status.running)


def _keeps_others_out(status: Status, now: float) -> bool:
    """Whether only the engines' end can free the device. A trainer's weights are never so lost."""
    if not (status.queue.is_wanted and status.place is Place.HOLDING) or status.engines.is_trained:
        return False
    since = status.blocking_since
    cannot_sleep = since is not None and status.sleep_failed_at >= since + _patience(status)
    return cannot_sleep or is_stuck(status, now)


def _patience(status: Status) -> float:
    return max(status.options.wait_seconds, _LEAST_PATIENCE_SECONDS)


# The engines.


def _engine_call(status: Status, now: float) -> Action | None:
    if status.doing or status.has_ended:
        return None
    if status.is_stale:
        return do.Look(is_needed=True)
    if order := _order_in_hand(status):
        action = _for_order(status, order, now)
    elif status.orders:
        action = _as_wanted(status, now) or do.Reply(status.orders[0])
    else:
        action = _as_wanted(status, now) or _for_requests(status, now)
    return action or (do.Look() if now >= status.progress_at + _LOOK_SECONDS else None)


def _for_order(status: Status, order: Call, now: float) -> Action | None:
    cause = _cause_of(order)
    weights = order.weights if order.kind is Kind.RELOAD else status.live or order.weights
    if order.kind is not Kind.WAKE and order.mode != "keep":
        is_aborting = _is_aborting(status)
        if status.requests and is_aborting and now < (status.aborted_at or now) + _ABORT_SECONDS:
            return do.Abort()
        # What an abort could not end may go on with new weights, but never with another name's.
        if (
            status.requests
            and not status.is_stopped
            and (_is_switch(status, order) or not is_aborting)
        ):
            return None if status.is_serving else _as_wanted(status, now)
        if len(status.running) > len(status.requests):
            return None
    fault = status.fault
    has_lacked_memory = fault and fault.may_pass and fault.at >= order.arrived
    if has_lacked_memory and not (status.engines.is_off_device or status.wanted is Wanted.SERVING):
        return _as_wanted(status, now)
    if _needs_device_for(status, order) and not _may_map(status, weights, now):
        return _prefetch(status, weights) if status.options.take_turns else None
    if order.kind is Kind.RELOAD:
        return do.Load(cause, order, weights)
    if order.kind is Kind.WAKE and not status.live:
        return do.Load(cause, order, weights)
    if order.is_vllms:
        return do.Forward(cause, order)
    return do.Wake(cause, order) if order.kind is Kind.WAKE else do.Sleep(cause, order, order.level)


def _as_wanted(status: Status, now: float) -> Action | None:
    """Finish or undo what a load, an abort or a failure has left half way."""
    engines = status.engines
    if engines.is_off_device or status.wanted is Wanted.LEFT_TO_OPERATOR:
        return None
    if status.wanted is Wanted.SERVING:
        return do.Wake(status.cause) if status.live and not status.is_serving else None
    if _may_try_sleep(status, now, _PAUSE_SECONDS):
        return do.Sleep(status.cause, level=engines.level, may_fall_back=True)
    return None


def _for_requests(status: Status, now: float) -> Action | None:
    """Wake for those that wait, give them their weights, or sleep if the device is not needed."""
    weights = _next_weights(status)
    if status.engines.is_off_device:
        if not _needs_device(status, now):
            return None
        if not _may_map(status, weights, now):
            return _prefetch(status, weights)
        is_live = weights == status.live
        return do.Wake(Cause.REQUEST) if is_live else do.Load(Cause.REQUEST, weights=weights)
    if status.wanted is not Wanted.SERVING:
        return None
    is_switch = weights != status.live
    if status.running:
        return _prefetch(status, weights) if is_switch else None
    is_due = _closing(status, now) is Cause.TURN or (status.queue.is_wanted and not is_switch)
    if is_due and _may_try_sleep(status, now, _PAUSE_SECONDS):
        return do.Sleep(Cause.TURN, may_fall_back=True)
    if is_switch:
        return do.Load(Cause.SWITCH, weights=weights)
    is_idle = now >= status.used_at + (status.options.idle_seconds or float("inf"))
    is_idle &= not status.waiting and _may_try_sleep(status, now, _LONGEST_PAUSE_SECONDS)
    return do.Sleep(Cause.IDLE) if is_idle else None


def _may_map(status: Status, weights: Weights | None, now: float) -> bool:
    """Whether a sleeper may take memory. Among others, it first shows that its workers answer."""
    has_answered = not status.options.take_turns or not _prefetch(status, weights)
    return status.has_turn and has_answered and not _is_pausing(status, now)


def _prefetch(status: Status, weights: Weights | None) -> Action | None:
    action = do.Prefetch(None if weights == status.live else weights)
    return None if action == status.prefetched else action


def _may_try_sleep(status: Status, now: float, pause: float) -> bool:
    return now >= status.sleep_failed_at + pause


def _next_weights(status: Status) -> Weights | None:
    """Return the weights to serve next: those of requests in flight that a sleep has frozen, or
    else of the call that has waited longest for other weights than serve now."""
    if status.requests and not status.is_serving:
        return status.live
    named = (call.weights or status.live for call in status.waiting)
    serving = status.live if status.is_serving else None
    return next((each for each in named if each and each != serving), status.live)


def _order_in_hand(status: Status) -> Call | None:
    return status.orders[0] if status.orders and not status.is_order_done else None


def _is_aborting(status: Status) -> bool:
    """An abort also ends the requests that earlier orders are waiting for."""
    return any(order.mode == "abort" for order in status.orders)


def _is_switch(status: Status, order: Call) -> bool:
    """Whether the order loads the weights of another name than is live."""
    is_reload = order.kind is Kind.RELOAD
    return bool(
        is_reload and order.weights and status.live and order.weights.name != status.live.name
    )


def _is_reloading(status: Status) -> bool:
    return bool(status.orders) and status.orders[0].kind is Kind.RELOAD


def _cause_of(order: Call) -> Cause:
    return Cause.RELOAD if order.kind is Kind.RELOAD else Cause.OPERATOR
