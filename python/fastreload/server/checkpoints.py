"""The checkpoints that a server has beside its own, and the weights that a name stands for now."""

import asyncio
import json
import time
from collections.abc import Awaitable
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

from fastreload.checkpoint import shelf
from fastreload.checkpoint.files import has_config
from fastreload.engine.frontend import Frontend
from fastreload.errors import Error, WakeError
from fastreload.reports import Report
from fastreload.server.calls import Weights
from fastreload.server.engines import Engines, stamp_of

#: A trainer writes the tokenizer after the weights, so a folder must have been still this long.
_STILL_SECONDS = 2.0
#: How many checks are remembered. A checkpoint whose check was forgotten is only checked again.
_REMEMBERED = 256


class Checkpoints:
    """Its methods raise a `WakeError` whose report has the HTTP status for that name alone."""

    def __init__(self, frontend: Frontend, engines: Engines) -> None:
        self._frontend, self._engines, self._options = frontend, engines, frontend.options
        #: Where the server's own model and those of `models` led at start-up, or at their reload.
        self._places: dict[str, Path] = {}
        #: The reloads that are under way. Their names already lead to the new places.
        self._moves: list[Weights] = []
        #: Each version's check, which all of its requests share. It gives the version's settings.
        self._checks: dict[Weights, asyncio.Task[str]] = {}

    async def start(self, path: str) -> Weights:
        """Check each of `models`, and return the weights that were loaded from `path`."""
        own = self._frontend.model_name
        for name in self._options.models or ():
            if self._frontend.is_own(name):
                raise WakeError(f"{name!r} is in models and is this server's own; rename one.")
            self._places[name] = Path((await self.find(name, is_reload=True)).place)
        place = self._places[own] = await asyncio.to_thread(self._frontend.place_of, path)
        # Files that have changed since the server began may not be those that it loaded.
        is_certain = shelf.stamp(place).changed_at < self._frontend.started_at
        # A server that could not come back to its own model does not start.
        return replace(await self.find(own), **{} if is_certain else {"stamp": ""})

    async def names(self) -> list[str]:
        root = self._options.models_dir
        found = await asyncio.to_thread(lambda: list(shelf.names(root))) if root else []
        others = (name for name in [*self._places, *found] if not self._frontend.is_own(name))
        return list(dict.fromkeys([*self._frontend.own_names, *others]))

    async def find(self, name: str | None, *, is_reload: bool = False) -> Weights:
        """Return a name's weights, once its folder is still and is known to fit the engine.

        `None` is the server's own name. A reload follows a link or a Hub id anew.
        """
        name = name or self._frontend.model_name
        deadline, earlier = time.monotonic() + max(self._options.wait_seconds, _STILL_SECONDS), None
        while True:
            weights, found = await asyncio.to_thread(self._look_up, name, is_reload)
            age = time.time() - found.changed_at
            # The file system's clock may be ahead, so a wait in which nothing changed counts.
            if weights in self._checks or found == earlier or age >= _STILL_SECONDS:
                return replace(weights, settings=await self._checked(weights))
            if time.monotonic() > deadline:
                text = f"{name!r} is still being written; {found.newest!r} has just changed."
                raise _error(HTTPStatus.SERVICE_UNAVAILABLE, text)
            await asyncio.sleep(_STILL_SECONDS - max(age, 0))
            earlier = found

    async def moving(self, weights: Weights, reload: Awaitable[Report]) -> Report:
        """Have a name lead to these weights' place during a reload, and for good if it succeeds."""
        self._moves.append(weights)
        try:
            answer = await reload
        finally:
            self._moves.remove(weights)
        if not answer["ok"]:
            self.forget(weights)
        elif weights.name in self._places:
            self._places[weights.name] = Path(weights.place)
        return answer

    def forget(self, weights: Weights) -> None:
        """Check them anew, since their load has failed. A sleeper can make only part of a check."""
        self._checks.pop(weights, None)

    def _look_up(self, name: str, is_reload: bool) -> tuple[Weights, shelf.Stamp]:
        """Return the weights as they are now, and what the file system says of their folder."""
        place, root = self._places.get(name), self._options.models_dir
        if place and (moves := [each for each in self._moves if each.name == name]):
            place = Path(moves[-1].place)
        if is_reload and (source := self._frontend.source_of(name)):
            try:
                place = self._frontend.place_of(source, asks_hub=True)
            except Error as error:
                raise _error(
                    HTTPStatus.BAD_REQUEST, f"{name!r} cannot be served: {error}"
                ) from error
        if not (place := place or (root and shelf.find(root, name))):
            raise _error(HTTPStatus.NOT_FOUND, f"The model `{name}` does not exist.")
        found = shelf.stamp(place)
        return Weights(name, str(place), stamp_of(place, found)), found

    async def _checked(self, weights: Weights) -> str:
        check = self._checks.pop(weights, None) or asyncio.create_task(self._check(weights))
        self._checks[weights] = check
        if len(self._checks) > _REMEMBERED:
            del self._checks[next(iter(self._checks))]
        try:
            return await asyncio.shield(check)
        except WakeError as error:
            # Its cause may pass with no change to the files, as when permissions are mended.
            self.forget(weights)
            code = HTTPStatus.BAD_REQUEST if error.report else HTTPStatus.SERVICE_UNAVAILABLE
            text = f"{weights.name!r} cannot be served: {error}"
            raise WakeError(text, (error.report or Report()) | Report(code=code)) from error

    async def _check(self, weights: Weights) -> str:
        place = Path(weights.place)
        if not await asyncio.to_thread(has_config, place):
            is_adapter = (place / "adapter_config.json").exists()
            cure = "is only an adapter; serve it with vLLM's --enable-lora and --lora-modules"
            text = cure if is_adapter else "has no config.json; it may be half written or deleted"
            raise _error(HTTPStatus.BAD_REQUEST, f"{weights.place!r} {text}.")
        return json.dumps((await self._engines.check(weights.place))["settings"])


def _error(code: HTTPStatus, text: str) -> WakeError:
    return WakeError(text, Report(code=code))
