"""What a server says of itself in its status, its log and `fastreload ps`."""

import logging
from collections import Counter
from typing import Any

from fastreload.client.steps import merged
from fastreload.errors import WakeError, sentence
from fastreload.reports import Live, Report, Served, ServerReport
from fastreload.server import actions as do
from fastreload.server.calls import Call, Kind, Weights
from fastreload.server.engines import State
from fastreload.server.status import Place, Status, Wanted

logger = logging.getLogger("vllm.fastreload")

#: The upper bounds of the histogram of waits, in seconds.
_BUCKETS = ("0.1", "0.25", "0.5", "1.0", "2.5", "5.0", "10.0", "30.0", "60.0", "300.0", "+Inf")
#: A request that is let in sooner than this has not had to wait.
_NO_WAIT_SECONDS = 0.001


class Counts:
    """What has happened so far to the server with this name and these devices."""

    def __init__(self, model_name: str, devices: list[str]) -> None:
        self.model_name, self.devices = model_name, devices
        self.sleeps, self.wakes, self.refusals = Counter[str](), Counter[str](), Counter[str]()
        self.waits, self.wait_seconds = dict.fromkeys(_BUCKETS, 0), 0.0
        self.turns, self.turn_wait_seconds, self.refused_reloads = 1, 0.0, 0
        #: The state, and the cause of the change to it, as the log has them.
        self.logged = State.SERVING, do.Cause.START
        self.switches = 0
        self._has_slept = False
        self._queued_at: float | None = None

    def note_action(self, action: do.Action, now: float) -> None:
        self.switches += isinstance(action, do.Load) and not action.order
        calls = action.calls if isinstance(action, do.Admit | do.Refuse) else ()
        for call in (call for call in calls if call.kind in (Kind.REQUEST, Kind.CONTROL)):
            if isinstance(action, do.Refuse):
                self.refusals[action.reason.value] += 1
            if (seconds := now - call.arrived) > _NO_WAIT_SECONDS:
                self.wait_seconds += seconds
                for bound in _BUCKETS:
                    self.waits[bound] += seconds <= float(bound)

    def note_status(self, status: Status, now: float) -> None:
        """Calls may overlap or be repeated, so count what has come of them."""
        if status.engines.is_off_device and not self._has_slept:
            self.sleeps[status.cause.value] += 1
            self._has_slept = True
        elif status.is_serving and self._has_slept:
            self.wakes[status.cause.value] += 1
            self._has_slept = False
        if status.place is Place.HOLDING and self._queued_at is not None:
            self.turns += 1
            self.turn_wait_seconds += now - self._queued_at
        self._queued_at = (self._queued_at or now) if status.place is Place.WAITING else None
        if (found := status.state(now))[0] is not self.logged[0]:
            change = (self.logged[0].value, found[0].value, found[1].value)
            logger.info("fastreload: %s -> %s (%s).", *change)
            self.logged = found


def of_error(error: Exception) -> Report:
    workers = (isinstance(error, WakeError) and error.report) or Report()
    return workers | Report(ok=False, error=sentence(error))


def of_admission(status: Status, call: Call) -> Report:
    """Tell the gate how to answer for the weights that are live."""
    digest = status.engines.digest if status.options.has_models else ""
    return served(call, status.live, digest)


def served(call: Call, weights: Weights | None, digest: str = "") -> Report:
    names, settings = [call.model] if call.model else [], weights.settings if weights else "{}"
    return Report(ok=True, served=Served(names=names, settings=settings, digest=digest))


def of_server(status: Status, counts: Counts, now: float) -> ServerReport:
    options, engines, fault = status.options, status.engines, status.fault
    failure, is_shared = status.why_unhealthy(now), options.take_turns
    until = "request" if status.wanted is Wanted.ASLEEP_UNTIL_REQUEST else None
    live, waiting = status.live, [call for call in status.waiting if call.kind is not Kind.RETRY]
    path = live.place if live and options.has_models else engines.path
    return ServerReport(
        model_name=counts.model_name,
        live=Live(name=live.name if live else None, path=path, digest=engines.digest),
        cause=counts.logged[1].value,
        healthy=not failure,
        failure=failure or (fault.text if fault else None),
        until="operator" if status.is_held else until,
        waiting=len(waiting),
        waiting_for=dict(Counter(call.weights.name for call in waiting if call.weights)),
        switches=counts.switches,
        in_flight=len(status.requests) + len(status.controls),
        turn=(Place.OUT if status.place is Place.LEAVING else status.place).value
        if is_shared
        else None,
        devices=counts.devices,
        ahead=[] if status.has_turn else list(status.queue.ahead),
        sleeps=dict(counts.sleeps),
        wakes=dict(counts.wakes),
        refusals=dict(counts.refusals),
        refused_reloads=counts.refused_reloads,
        waits=dict(counts.waits),
        wait_seconds=counts.wait_seconds,
        turns=counts.turns * is_shared,
        turn_wait_seconds=counts.turn_wait_seconds,
    )


def of_status(status: Status, counts: Counts, now: float) -> Report:
    server, state = of_server(status, counts, now), status.state(now)[0]
    own = Report(asleep=bool(status.engines.tags), state=state.value, server=server)
    return merged(status.engines.ranks) | own


def details(status: Status, counts: Counts, now: float) -> dict[str, Any]:
    """Return what `fastreload ps` shows, beyond what the queue itself says."""
    server: dict[str, Any] = dict(of_server(status, counts, now))
    shown = ("live", "healthy", "until", "in_flight", "waiting", "waiting_for")
    state = "stuck" if status.is_stuck(now) else status.state(now)[0].value
    failure = server["failure"] and server["failure"][:1000]
    return {key: server[key] for key in shown} | {"state": state, "failure": failure}
