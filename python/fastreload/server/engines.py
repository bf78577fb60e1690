"""The calls that a server makes on its engines. Each raises `WakeError` if it fails."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastreload.client.steps import attempt, call, reset_caches, run_async, wake_steps
from fastreload.engine.frontend import Frontend
from fastreload.engine.guard import OBSERVE
from fastreload.errors import WakeError
from fastreload.reports import Report
from fastreload.server.view import View

#: What a trainer's save changes in `config.json`, with no effect on the model that vLLM builds.
_INCIDENTAL = {
    *("_name_or_path", "transformers_version", "use_cache", "dtype", "torch_dtype"),
    *("pad_token_id", "bos_token_id", "attention_dropout", "initializer_range"),
}


class Engines:
    """All of a server's data-parallel engines, which every call reaches."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self._client = frontend, frontend.engine_client
        self._config_file = Path(frontend.model_path, "config.json")
        #: Empty unless the model is a local folder. Others cannot change under their name.
        self._config: dict[str, Any] = {}
        with suppress(WakeError):
            self._config = self._read_config()

    @property
    def are_dead(self) -> bool:
        return self._frontend.has_ended

    async def look(self, *, asks_workers: bool = False) -> View:
        client = self._client
        return View(await _one(lambda: client.collective_rpc(OBSERVE, args=(asks_workers,))))

    def check_can_sleep(self) -> None:
        if not self._frontend.can_sleep:
            raise WakeError("This engine cannot sleep; start it with --enable-sleep-mode.")

    async def sleep(self, level: int, mode: str) -> None:
        """Level 0 only pauses."""
        await _one(lambda: self._client.sleep(level, mode))

    async def wake(self) -> Report:
        return await run_async(wake_steps(self._client))

    async def wake_weights(self) -> None:
        """Give the weights their memory, even if they cannot be restored, and stay paused."""
        await _one(lambda: self._client.wake_up(["weights"]))

    async def prefetch(self) -> Report:
        return await run_async(call(self._client, "fastreload_prefetch"))

    async def check_reload(self) -> None:
        """Raise unless what the model's path holds now fits. Requests go on meanwhile."""
        await run_async(call(self._client, "_fastreload_check_roll_out"))
        if self._config and (key := _first_change(self._config, self._read_config())):
            raise WakeError(
                f"{str(self._config_file)!r} has another {key!r} than the model that runs, and a "
                "reload changes only weights; restart the server to serve it."
            )

    async def reload(self) -> Report:
        """The engines must be paused."""
        await run_async(reset_caches(self._client))
        return await run_async(call(self._client, "_fastreload_roll_out"))

    def _read_config(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._config_file.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise WakeError(f"{str(self._config_file)!r} cannot be read: {error}.") from error


async def _one(action: Callable[[], Any]) -> Any:
    return await run_async(attempt(action))


def _first_change(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """Keys that only one has are no change, since each release of Transformers saves others."""
    for key in sorted(old.keys() & new.keys() - _INCIDENTAL):
        if isinstance(old[key], dict) and isinstance(new[key], dict):
            if inner := _first_change(old[key], new[key]):
                return f"{key}.{inner}"
        elif old[key] != new[key]:
            return key
    return None
