"""In an API server: vLLM's serving objects, as a start on another checkpoint would have made them.

vLLM reads a model's name, chat template, stop tokens and sampling defaults once. A view has shallow
copies of the objects that hold them, so that all views share the tokenizer's tables, the caches and
the stores. A route finds its objects through `request.app.state`.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fastreload.engine import internals

#: The classes whose objects a view copies have one of these in their names.
_COPIED = ("Serving", "ModelRegistry", "OnlineRenderer", "OnlineDerenderer")


class Overlay:
    """An object with some of its attributes replaced. Writes reach the object itself."""

    def __init__(self, base: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _fastreload_base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fastreload_base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fastreload_base, name, value)


class View:
    """The API server for one version of one checkpoint."""

    def __init__(self, app_state: Any, names: tuple[str, ...], settings: str, digest: str) -> None:
        """With no `names`, `settings` or `digest`, that part stays as at start-up."""
        self._settings: dict[str, Any] = json.loads(settings)
        engine_client = app_state.engine_client
        self._input_processor, renderer = engine_client.input_processor, engine_client.renderer
        #: What each attribute of this name becomes, in whichever object has it.
        self._changes: dict[str, Callable[[Any], Any]] = {}
        if names:
            self._changes["base_model_paths"] = lambda own: [_model_path(own, n) for n in names]
        if digest and app_state.args.fingerprint_mode == "full":
            self._changes["system_fingerprint"] = lambda own: own and f"{own}-{digest}"
        if "sampling" in self._settings:
            self._changes["default_sampling_params"] = lambda _: self._settings["sampling"]
        if isinstance(template := self._settings.get("chat_template"), str):
            # One that the command line has given stays. vLLM 0.35 keeps it in each object.
            self._changes["chat_template"] = lambda own: own or template
        self._renderer = (
            self._with_tokens(renderer) if "special_tokens" in self._settings else renderer
        )
        self._copies: dict[int, Any] = {id(renderer): self._renderer}
        self.state = Overlay(app_state, **{k: self._copied(v) for k, v in app_state._state.items()})

    def enter_engine(self, first_fields: dict[str, Any]) -> None:
        """Give its stop tokens to the requests that follow. No other view has any running."""
        input_processor = self._input_processor
        input_processor.generation_config_fields = self._settings.get("generation", first_fields)
        input_processor.renderer = self._renderer

    def _copied(self, value: Any) -> Any:
        if id(value) not in self._copies and any(name in type(value).__name__ for name in _COPIED):
            own = self._copies[id(value)] = copy.copy(value)
            for name, inner in vars(value).items():
                vars(own)[name] = self._changes.get(name, self._copied)(inner)
        return self._copies.get(id(value), value)

    def _with_tokens(self, stock: Any) -> Any:
        """Return the renderer with this checkpoint's template and special tokens."""
        settings, renderer = self._settings, copy.copy(stock)
        kind, pool = type(stock.tokenizer), internals.ThreadSafeHFTokenizerMixin
        # vLLM's pool would have a stock tokenizer fill in the template. It still does the encoding.
        unpooled: Any = next(each for each in kind.__mro__ if not issubclass(each, pool))
        members = {"apply_chat_template": unpooled.apply_chat_template}
        members["special_tokens_map"] = settings["special_tokens"]
        # `copy` would give a tokenizer a pool of whole copies of its own.
        renderer.tokenizer = object.__new__(type(kind.__name__, (kind,), members))
        own = {key: settings[key] for key in ("chat_template", "eos_token_id")}
        vars(renderer.tokenizer).update(vars(stock.tokenizer) | own)
        if (
            config := vars(renderer).get("chat_template_config")
        ) and "chat_template" in self._changes:
            template = self._changes["chat_template"](config.chat_template)
            vars(renderer)["chat_template_config"] = replace(config, chat_template=template)
        return renderer


def _model_path(own: list[Any], name: str) -> Any:
    """Return what `/v1/models` says of a name. Only the server's own show its path."""
    return next((p for p in own if p.name == name), replace(own[0], name=name, model_path=name))
