"""Adds the workers' totals and the server's state to `/metrics`. A scrape calls no worker."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator

from fastapi import FastAPI, Request, Response
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from fastreload.engine import frontend
from fastreload.reports import Report
from fastreload.server.calls import Reason
from fastreload.server.engines import State

_STATES = ("valid", "discarded", "failed")
_REASONS = [reason.value for reason in Reason]
_MODEL = "model_name"
#: Each operation, and the label that tells its kinds apart.
_OPERATIONS = {"sleep": "level", "wake": "route", "reload": "route", "update": "route"}


def attach(app: FastAPI, status: Callable[[], Awaitable[Report]]) -> None:
    """Take the place of vLLM's route, and call it."""
    stock = frontend.endpoint(app, "/metrics")

    async def metrics(request: Request) -> Response:
        report = await status()
        theirs = await asyncio.to_thread(stock, request)
        ours = generate_latest(Metrics(report)) if report["ok"] else b""
        return Response(theirs.body + ours, media_type=theirs.headers["content-type"])

    app.add_api_route("/metrics", metrics, methods=["GET"])


class Metrics(Collector):
    def __init__(self, status: Report) -> None:
        self._status, self._ranks = status, status["ranks"]

    def collect(self) -> Iterator[Metric]:
        yield from self._work()
        yield from self._state()
        yield from self._server()

    def _work(self) -> Iterator[Metric]:
        read = CounterMetricFamily(
            "fastreload_read_bytes", "Bytes that all ranks loaded.", labels=["operation", "route"]
        )
        failures = CounterMetricFamily(
            "fastreload_failures", "Operations that failed.", labels=["operation"]
        )
        for operation, label in _OPERATIONS.items():
            text = f"Time that the slowest rank took over each {operation}."
            seconds = SummaryMetricFamily(f"fastreload_{operation}_seconds", text, labels=[label])
            ranks = [rank["totals"][operation] for rank in self._ranks]
            for kind in sorted({kind for rank in ranks for kind in rank["done"]}):
                done = [rank["done"][kind] for rank in ranks if kind in rank["done"]]
                slowest = max(each["seconds"] for each in done)
                seconds.add_metric([kind], max(each["count"] for each in done), slowest)
                if label == "route":
                    read.add_metric([operation, kind], sum(each["bytes"] for each in done))
            refused = self._status["server"]["refused_reloads"] * (operation == "reload")
            failures.add_metric([operation], max(rank["failures"] for rank in ranks) + refused)
            yield seconds
        yield from (read, failures)

    def _state(self) -> Iterator[Metric]:
        states = GaugeMetricFamily(
            "fastreload_weights_state", "1 for each model's state.", labels=["model", "state"]
        )
        models = [item for rank in self._ranks for item in rank["models"].items()]
        for role in dict(models):
            worst = max((model["state"] for r, model in models if r == role), key=_STATES.index)
            for state in _STATES:
                states.add_metric([role, state], state == worst)
        yield states
        is_asleep = self._status["asleep"]
        yield GaugeMetricFamily("fastreload_asleep", "1 while any memory is asleep.", is_asleep)

    def _server(self) -> Iterator[Metric]:
        server, state = self._status["server"], self._status["state"]
        model = [server["model_name"]]
        for name, text, label, always, counts in (
            ("wakes", "Wakes.", "cause", ["request", "operator"], server["wakes"]),
            ("sleeps", "Sleeps.", "cause", ["idle", "turn", "operator"], server["sleeps"]),
            ("refused", "Requests refused.", "reason", _REASONS, server["refusals"]),
        ):
            counter = CounterMetricFamily(f"fastreload_{name}", text, labels=[_MODEL, label])
            for kind, count in (dict.fromkeys(always, 0) | counts).items():
                counter.add_metric([*model, kind], count)
            yield counter
        states = GaugeMetricFamily("fastreload_state", "1 for its state.", labels=[_MODEL, "state"])
        for each in State:
            states.add_metric([*model, each.value], each.value == state)
        waits = HistogramMetricFamily(
            "fastreload_wait_seconds", "Time that requests waited to be let in.", labels=[_MODEL]
        )
        waits.add_metric(model, list(server["waits"].items()), server["wait_seconds"])
        live = GaugeMetricFamily(
            "fastreload_live_model", "1 for the weights that it has.", labels=[_MODEL, "name"]
        )
        if served := server["live"]["name"]:
            live.add_metric([*model, served], 1)
        wanted = GaugeMetricFamily(
            "fastreload_waiting_for",
            "Requests that wait for a checkpoint.",
            labels=[_MODEL, "name"],
        )
        for checkpoint, count in server["waiting_for"].items():
            wanted.add_metric([*model, checkpoint], count)
        yield from (states, waits, live, wanted)
        gauge, total = GaugeMetricFamily, CounterMetricFamily
        for family, name, text, value in (
            (gauge, "waiting_requests", "Requests that wait to be let in.", server["waiting"]),
            (gauge, "holds_turn", "1 while it has its turn.", server["turn"] == "holding"),
            (total, "switches", "Switches between checkpoints.", server["switches"]),
            (total, "turns", "Turns that it has had.", server["turns"]),
            (total, "turn_wait_seconds", "Time spent in the queue.", server["turn_wait_seconds"]),
        ):
            metric = family(f"fastreload_{name}", text, labels=[_MODEL])
            metric.add_metric(model, value)
            yield metric
