"""Chooses what a server does next. It reads a `Status` and the time, and changes nothing."""

from fastreload.server import actions as do
from fastreload.server.actions import Action, Cause
from fastreload.server.admission import ABORT_SECONDS, admission, refusal
from fastreload.server.calls import Call, Kind, Weights
from fastreload.server.status import LONGEST_PAUSE_SECONDS, PAUSE_SECONDS, Place, Status, Wanted

#: A waiter looks at the queue this often. A holder looks less often, and a sleeper seldom.
POLL_SECONDS = 0.01
_IDLE_POLLS, _BUSY_POLLS, _LONGEST_POLL_SECONDS = 2, 20, 1.0
#: The engines are asked for their status at least this often.
_LOOK_SECONDS = 1.0


def next_action(status: Status, now: float) -> Action | None:
    """Return `None` if there is nothing to do until the next event, or until time has passed."""
    if not status.has_ended and _keeps_others_out(status, now):
        return do.Kill()
    answer = admission(status, now) or refusal(status, now)
    return answer or _poll(status, now) or _engine_call(status, now)


def poll_seconds(status: Status) -> float:
    """A busy holder could not yield at once anyway, and its requests need the processor."""
    if status.place is not Place.HOLDING:
        return POLL_SECONDS if status.place is Place.WAITING else _LONGEST_POLL_SECONDS
    is_busy = status.requests or isinstance(status.doing, do.Change)
    return min(POLL_SECONDS * (_BUSY_POLLS if is_busy else _IDLE_POLLS), _LONGEST_POLL_SECONDS)


def _keeps_others_out(status: Status, now: float) -> bool:
    """Whether only the engines' end can free the device. A trainer's weights are never so lost."""
    if not (status.queue.is_wanted and status.place is Place.HOLDING) or status.engines.is_trained:
        return False
    since = status.blocking_since
    cannot_sleep = since is not None and status.sleep_failed_at >= since + status.options.patience
    return cannot_sleep or status.is_stuck(now)


def _poll(status: Status, now: float) -> Action | None:
    if status.polled_at is None:
        return None
    wants_turn = status.options.take_turns and _wants_turn(status, now)
    has_changed = wants_turn == (status.place is Place.OUT)
    is_due = now >= status.polled_at + poll_seconds(status)
    return do.Poll(wants_turn) if has_changed or is_due else None


def _wants_turn(status: Status, now: float) -> bool:
    """A sleeper whose engines are slow to answer stays out of the queue meanwhile."""
    if status.has_ended or status.place is Place.LEAVING:
        return False
    may_map = isinstance(status.doing, do.Change) and status.has_turn
    if may_map or not status.engines.is_off_device:
        return True
    return status.needs_device(now) and not status.is_slow(now)


def _engine_call(status: Status, now: float) -> Action | None:
    if status.doing or status.has_ended:
        return None
    if status.is_stale:
        return do.Look(is_needed=True)
    if status.order:
        action = _for_order(status, status.order, now)
    elif status.orders:
        action = _as_wanted(status, now) or do.Reply(status.orders[0])
    else:
        action = _as_wanted(status, now) or _for_requests(status, now)
    return action or (do.Look() if now >= status.progress_at + _LOOK_SECONDS else None)


def _for_order(status: Status, order: Call, now: float) -> Action | None:
    if order.kind is not Kind.WAKE and order.mode != "keep":
        is_aborting = status.requests and status.is_aborting
        if is_aborting and now < (status.aborted_at or now) + ABORT_SECONDS:
            return do.Abort()
        # What an abort could not end may go on with new weights, but never with another name's.
        must_end = not is_aborting or status.changes_name(order)
        if status.requests and must_end and not status.is_stopped:
            return _as_wanted(status, now)
        if status.controls:
            return None
    fault, cause = status.fault, do.cause_of(order)
    has_lacked_memory = fault and fault.may_pass and fault.at >= order.arrived
    if has_lacked_memory and not (status.engines.is_off_device or status.wanted is Wanted.SERVING):
        return _as_wanted(status, now)
    weights = order.weights if order.kind is Kind.RELOAD else status.live or order.weights
    if status.needs_device_for(order) and not _may_map(status, weights, now):
        return _prefetch(status, weights) if status.options.take_turns else None
    if order.kind is Kind.RELOAD or (order.kind is Kind.WAKE and not status.live):
        return do.Load(cause, order, weights)
    if order.is_vllms:
        return do.Forward(cause, order)
    return do.Wake(cause, order) if order.kind is Kind.WAKE else do.Sleep(cause, order, order.level)


def _as_wanted(status: Status, now: float) -> Action | None:
    """Finish or undo what a load, an abort or a failure has left half way."""
    if status.engines.is_off_device or status.wanted is Wanted.LEFT_TO_OPERATOR:
        return None
    if status.wanted is Wanted.SERVING:
        return do.Wake(status.cause) if status.live and not status.is_serving else None
    sleep = do.Sleep(status.cause, level=status.engines.level, may_fall_back=True)
    return sleep if now >= status.sleep_failed_at + PAUSE_SECONDS else None


def _for_requests(status: Status, now: float) -> Action | None:
    """Wake for those that wait, give them their weights, or sleep if the device is not needed."""
    weights, pause = status.next_weights, now - status.sleep_failed_at
    is_switch, is_used = weights != status.live, status.requests or status.controls
    if status.engines.is_off_device:
        if not status.needs_device(now):
            return None
        if not _may_map(status, weights, now):
            return _prefetch(status, weights)
        return do.Load(Cause.REQUEST, weights=weights) if is_switch else do.Wake(Cause.REQUEST)
    if status.wanted is not Wanted.SERVING:
        return None
    # Calls that have long given the engines no work, as from a frozen API server, hold no turn.
    # Their weights will come back, so they can go on after a sleep.
    may_yield = not is_used or now >= status.used_at + status.options.patience
    is_due = status.closing(now) is Cause.TURN or (status.queue.is_wanted and not is_switch)
    if may_yield and is_due and pause >= PAUSE_SECONDS:
        return do.Sleep(Cause.TURN, may_fall_back=True)
    if is_switch:
        return _prefetch(status, weights) if is_used else do.Load(Cause.SWITCH, weights=weights)
    is_idle = now >= status.used_at + (status.options.idle_seconds or float("inf"))
    may_sleep = not (is_used or status.waiting) and pause >= LONGEST_PAUSE_SECONDS
    return do.Sleep(Cause.IDLE) if is_idle and may_sleep else None


def _may_map(status: Status, weights: Weights | None, now: float) -> bool:
    """Whether a sleeper may take memory. Among others, it first shows that its workers answer."""
    has_answered = not status.options.take_turns or not _prefetch(status, weights)
    return status.has_turn and has_answered and not status.is_pausing(now)


def _prefetch(status: Status, weights: Weights | None) -> Action | None:
    action = do.Prefetch(None if weights == status.live else weights)
    return None if action == status.prefetched else action
