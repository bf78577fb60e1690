"""Adds the workers' totals to `/metrics`, which sees only the API server's own process."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from fastapi import FastAPI, Request, Response
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from fastreload.errors import WakeError
from fastreload.reports import Report

#: A busy worker, as during a wake, delays a scrape this long at most. It gets the last totals.
_PATIENCE_SECONDS = 1.0
_STATES = ("valid", "discarded", "failed")
#: Each operation, and the label that tells its kinds apart.
_OPERATIONS = {"sleep": "level", "wake": "route", "reload": "route", "update": "route"}


class Metrics(Collector):
    def __init__(self, status: Callable[[], Awaitable[Report]]) -> None:
        self._status = status
        self._ranks: list[Report] = []
        self._refreshing: asyncio.Task[None] | None = None

    def attach(self, app: FastAPI) -> None:
        """Takes the place of vLLM's route, and calls it."""
        routes = (vars(route) for route in app.routes)
        stock = next(route["endpoint"] for route in routes if route.get("path") == "/metrics")

        async def metrics(request: Request) -> Response:
            if self._refreshing is None or self._refreshing.done():
                self._refreshing = asyncio.create_task(self._refresh())
            await asyncio.wait([self._refreshing], timeout=_PATIENCE_SECONDS)
            theirs = await asyncio.to_thread(stock, request)
            body = theirs.body + generate_latest(self)
            return Response(body, media_type=theirs.headers["content-type"])

        app.add_api_route("/metrics", metrics, methods=["GET"])

    async def _refresh(self) -> None:
        with suppress(WakeError):
            self._ranks = (await self._status())["ranks"]

    def collect(self) -> Iterator[Metric]:
        if self._ranks:
            yield from self._work()
            yield from self._state()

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
            failures.add_metric([operation], max(rank["failures"] for rank in ranks))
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
        is_asleep = any(rank["asleep"] for rank in self._ranks)
        yield GaugeMetricFamily("fastreload_asleep", "1 while any memory is asleep.", is_asleep)
