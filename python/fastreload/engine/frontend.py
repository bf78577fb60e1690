"""vLLM's API server, as far as `server/` needs it: its plugins, its key, its app and its engine."""

import asyncio
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fastreload.checkpoint.files import locate
from fastreload.engine import internals, sharing, switch
from fastreload.engine.views import Overlay, View
from fastreload.reports import Footprint, Served
from fastreload.turns.turn import Turn

#: How many views are kept. One takes about a millisecond to make again.
_VIEWS = 64

#: The configuration that this process made last. vLLM gives its endpoint plugins none.
_vllm_config: Any = None


def remember(vllm_config: Any) -> None:
    global _vllm_config
    _vllm_config = vllm_config


def load_endpoint_plugins(stock: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
    """Give every server that has opted in our plugin, which guards its routes.

    vLLM would load it only if `VLLM_PLUGINS` names it, and would start without it after an error.
    """
    if _vllm_config is None or not switch.has_opted_in(_vllm_config):
        return stock(*args, **kwargs)
    options, are_named = switch.options_of(_vllm_config), internals.envs.VLLM_PLUGINS is not None
    ours = resolve_name("fastreload.server.routes:Routes")(
        has_own_routes=are_named or options.is_automatic, serves_routers=options.always_level2
    )
    theirs = stock(*args, **kwargs) if are_named else []
    return [*(plugin for plugin in theirs if plugin.name != ours.name), ours]


class Frontend:
    """One API server of an engine that has opted in."""

    def __init__(self, engine_client: Any, app_state: Any, server_args: Any) -> None:
        internals.check(engine_client=engine_client, app_state=app_state, server_args=server_args)
        self._app_state, self._vllm_config = app_state, engine_client.vllm_config
        #: vLLM's `AsyncLLM`, which reaches every data-parallel engine.
        self.engine_client = engine_client
        self.options = switch.options_of(self._vllm_config)
        model_config = self._vllm_config.model_config
        self.model_name: str = model_config.served_model_name
        self.can_sleep: bool = model_config.enable_sleep_mode
        #: This API server's number, how many there are, and a secret that only they share.
        self.number, self.count = sharing.api_servers(self._vllm_config)
        self.secret = sharing.secret(self._vllm_config)
        self._address, self._own_source = _address(server_args), server_args.model
        #: When the configuration was read, in seconds since the epoch. The load came later.
        self.started_at: float = model_config._fastreload_time
        self._view = lru_cache(_VIEWS)(partial(View, app_state))
        self._first_fields = engine_client.input_processor.generation_config_fields
        #: Gives the path by which vLLM chooses a call's route, which leaves `--root-path` out.
        self.route_path: Callable[[Any], str] = internals.get_route_path
        #: Tells whether a request's headers carry the API key. It is `None` if there is no key.
        self.has_key: Callable[[Any], bool] | None = None
        if keys := list(filter(None, server_args.api_key or [internals.envs.VLLM_API_KEY])):
            self.has_key = internals.AuthenticationMiddleware(None, keys).verify_token

    @staticmethod
    def is_wanted_by(engine_client: Any) -> bool:
        """Whether there is an engine, and it has opted in."""
        return engine_client is not None and switch.has_opted_in(engine_client.vllm_config)

    @property
    def has_ended(self) -> bool:
        """Whether an engine has died."""
        return bool(self.engine_client.errored)

    def take_over_turn(self, footprints: dict[str, Footprint]) -> Turn:
        """Carry on the turn in which the server has started. It raises if that strands another."""
        return sharing.take_over(self._vllm_config, self.options, self._address, footprints)

    def is_own(self, model: str | None) -> bool:
        """Whether a request for this model is one for the server's own, or for an adapter of it."""
        openai_serving_models = self._app_state.openai_serving_models
        is_adapter = model in openai_serving_models.lora_requests
        return not model or is_adapter or bool(openai_serving_models.is_base_model(model))

    @property
    def takes_any_name(self) -> bool:
        """Whether vLLM serves a model that it does not know, or looks for such an adapter."""
        openai_serving_models, envs = self._app_state.openai_serving_models, internals.envs
        resolves = envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING and openai_serving_models.lora_resolvers
        return bool(resolves or envs.VLLM_SKIP_MODEL_NAME_VALIDATION)

    def source_of(self, name: str) -> str | None:
        """Return the path or Hub id that the options give for a name, or the server's own."""
        return (
            self._own_source if name == self.model_name else (self.options.models or {}).get(name)
        )

    def place_of(self, source: str, *, asks_hub: bool = False) -> Path:
        """Return the folder that a path or a Hub id leads to. It may download, and so block."""
        model_config, load_config = self._vllm_config.model_config, self._vllm_config.load_config
        revision = model_config.revision if source == self._own_source else None
        # vLLM's revision also carries the commit that it led to at start-up.
        revision = str(revision) if revision and asks_hub else revision
        return locate(source, revision, load_config.download_dir, with_settings=True).path.resolve()

    def serve_as(self, scope: Any, served: Served, *, runs_model: bool) -> None:
        """Have a call's route find the names and settings of these weights."""
        view = self._view(tuple(served["names"]), served["settings"], served["digest"])
        if runs_model:
            view.enter_engine(self._first_fields)
        scope["app"] = Overlay(scope["app"], state=view.state)

    @property
    def own_names(self) -> list[str]:
        return [each.name for each in self._app_state.openai_serving_models.base_model_paths]

    def background_tasks(self, path: str) -> set[asyncio.Task[None]]:
        """Return the work that goes on after calls on this path have been answered."""
        openai_serving_responses = getattr(self._app_state, "openai_serving_responses", None)
        if path != "/v1/responses" or not openai_serving_responses:
            return set()
        return set(openai_serving_responses.background_tasks.values())


def endpoint(app: Any, path: str) -> Callable[[Any], Any]:
    """Return the function that answers one of vLLM's own routes."""
    for route in map(vars, app.routes):
        if route.get("path") == path and "endpoint" in route:
            found: Callable[[Any], Any] = route["endpoint"]
            return found
    raise internals.UnsupportedRelease(f"it lacks the route {path}")


def _address(server_args: Any) -> str:
    if server_args.uds:
        return f"unix:{server_args.uds}"
    host = "localhost" if server_args.host in (None, "", "0.0.0.0", "::") else server_args.host
    scheme, port = "https" if server_args.ssl_keyfile else "http", server_args.port
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def attach_sleep_routes(app: Any) -> None:
    """Serve vLLM's `/sleep`, `/wake_up` and `/is_sleeping` without its other development routes."""
    internals.attach_router(app)
