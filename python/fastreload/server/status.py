"""All that decides what a server does, as one value, and what follows from it at a given time."""

from dataclasses import dataclass, field
from enum import Enum, auto

from fastreload.options import Options
from fastreload.server import actions as do
from fastreload.server.actions import Cause
from fastreload.server.calls import Call, Kind, Weights
from fastreload.server.engines import EngineStatus, OutOfMemory, State
from fastreload.turns.turn import Queue

NEVER = float("-inf")
#: Engines that take longer than this to answer are slow.
SLOW_SECONDS = 2.0
#: The pause after a failure doubles from the first of these. It reaches the last only where a retry
#: is costly: one that would put another server to sleep, or an idle server's sleep.
_FIRST_PAUSE_SECONDS, PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 4.0, 30.0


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

    #: Calls that are yet to be let in, in order of arrival, and those of each kind that have been.
    waiting: tuple[Call, ...] = ()
    requests: tuple[Call, ...] = ()
    controls: tuple[Call, ...] = ()
    #: The first order is being carried out. Once it is done, it only awaits its reply.
    orders: tuple[Call, ...] = ()
    is_order_done: bool = False

    #: The call on the engines that is in progress, and when they last answered or used the disk.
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
    #: When the last poll ended, or `None` while one is in progress.
    polled_at: float | None = NEVER

    #: When a call last began or ended or the engines had a request, and when the live weights
    #: began to serve.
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
    def is_known(self) -> bool:
        """Whether the engines have answered since one of vLLM's routes may have changed them."""
        return not (self.is_stale or self.doing == do.Look(is_needed=True))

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
    def order(self) -> Call | None:
        """The order that is being carried out."""
        return self.orders[0] if self.orders and not self.is_order_done else None

    @property
    def is_aborting(self) -> bool:
        """An abort also ends the requests that earlier orders are waiting for."""
        return any(order.mode == "abort" for order in self.orders)

    @property
    def next_weights(self) -> Weights | None:
        """Those of the call that has waited longest, other than the ones that serve now."""
        if self.requests and not self.is_serving:
            return self.live
        named = (call.weights or self.live for call in self.waiting)
        serving = self.live if self.is_serving else None
        return next((each for each in named if each and each != serving), self.live)

    def changes_name(self, order: Call) -> bool:
        """Whether the order loads the weights of another name than is live."""
        new = order.weights if order.kind is Kind.RELOAD else None
        return bool(new and self.live and new.name != self.live.name)

    def needs_device_for(self, order: Call) -> bool:
        # Only weights that are on the device can be saved, and their host copy then freed.
        is_deeper = not order.is_vllms and order.level > self.engines.level
        return self.engines.is_off_device and (order.kind is not Kind.SLEEP or is_deeper)

    def needs_device(self, now: float) -> bool:
        """Whether a server that is off the device has a reason to go back on."""
        if self.is_pausing(now):
            return False
        if self.orders:
            return bool(self.order and self.needs_device_for(self.order))
        is_asked = self.waiting or self.engines.has_requests or self.wanted is Wanted.SERVING
        return bool(is_asked and not self.is_held and self.next_weights)

    def closing(self, now: float) -> Cause | None:
        """Say why no further calls are let in, if a rival or other weights have waited enough."""
        seconds = self.options.turn_seconds
        is_over = self.turn_at is not None and now >= self.turn_at + seconds
        if is_over and self.queue.is_wanted and now >= self.sleep_failed_at + PAUSE_SECONDS:
            return Cause.TURN
        is_due = now >= self.ready_at + seconds and self.next_weights != self.live
        return Cause.SWITCH if is_due else None

    def is_pausing(self, now: float) -> bool:
        """Whether it is too soon to try again what has failed. An operator's first try never is."""
        if not (fault := self.fault) or self.place is not Place.OUT:
            return False
        if self.orders and self.orders[0].arrived > fault.at:
            return False
        if not fault.may_pass and (self.orders or self.options.has_models):
            return False
        most = LONGEST_PAUSE_SECONDS if self.queue.is_wanted else PAUSE_SECONDS
        return now < fault.at + min(_FIRST_PAUSE_SECONDS * (1 << min(fault.count - 1, 10)), most)

    def is_slow(self, now: float) -> bool:
        return self.doing is not None and now >= self.progress_at + SLOW_SECONDS

    def is_stuck(self, now: float) -> bool:
        """The engines are asked every second, so this shows whatever has made them hang."""
        return self.doing is not None and now >= self.progress_at + self.options.patience

    def why_broken(self, now: float) -> str | None:
        """Say why the engines can take no call."""
        if self.has_ended:
            return "Its engine has ended."
        text = f"Its engine is stuck: it has not answered for {now - self.progress_at:.0f} s."
        return text if self.is_stuck(now) else None

    def why_unhealthy(self, now: float) -> str | None:
        """Say why no request can succeed until a person acts, or the server restarts."""
        fault = self.fault.text if self.fault and not self.fault.may_pass else None
        # Among many checkpoints, a fault in the weights is one name's alone.
        weights = None if self.options.has_models else fault or self.engines.failure
        return self.why_broken(now) or weights or (None if self.has_turn else self.queue.problem)

    def state(self, now: float) -> tuple[State, Cause]:
        """Return the state that reports give, and what has caused it."""
        doing, order, engines = self.doing, self.order, self.engines
        if isinstance(doing, do.Change):
            if isinstance(doing, do.Sleep) or (doing.order and doing.order.kind is Kind.SLEEP):
                state = State.ASLEEP if engines.is_off_device else State.DRAINING
                return State.FAILED if self.fault else state, doing.cause
            state = engines.state if isinstance(doing, do.Wake) else State.PAUSED
            return State.WAKING if engines.tags else state, doing.cause
        if self.is_serving or doing == do.Abort():
            if order and order.kind is not Kind.WAKE:
                return State.DRAINING, do.cause_of(order)
            if (self.requests or self.controls) and (cause := self.closing(now)):
                return State.DRAINING, cause
        if self.has_turn and engines.is_off_device and self.needs_device(now):
            return State.WAKING, do.cause_of(order) if order else Cause.REQUEST
        has_failed = not self.is_serving and (self.fault or self.why_broken(now))
        return State.FAILED if has_failed else engines.state, self.cause
