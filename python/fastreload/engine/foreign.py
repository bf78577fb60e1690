"""Follows the loads that vLLM does itself: from an iterator, or by its weight transfer."""

from collections.abc import Callable
from contextlib import suppress

from fastreload.engine import releases
from fastreload.engine.model import Model, State
from fastreload.engine.ranks import Agreed
from fastreload.engine.state import Weights


def reload(weights: Weights, stock: Callable[[], object]) -> None:
    weights.ranks.together(lambda: _prepare(weights, weights.models[:1]))
    _write(weights, weights.models[:1], stock)


def start_transfer(weights: Weights, role: str, stock: Callable[[], object]) -> None:
    weights.ranks.together(lambda: _prepare(weights, _with_role(weights, role)))
    weights.ranks.together(stock)


def go_on(weights: Weights, stock: Callable[[], object]) -> None:
    """Any later call of a weight transfer."""
    worker = weights.worker
    if not worker._weight_update_active:
        weights.ranks.together(stock)
        return
    role = "draft" if worker._weight_update_is_draft else "target"
    _write(weights, _with_role(weights, role), stock)


def _with_role(weights: Weights, role: str) -> list[Model]:
    return [model for model in weights.models if model.role == role]


def _prepare(weights: Weights, models: list[Model]) -> None:
    weights.check_mapped()
    weights.check_idle()
    for model in models:
        model.prepare()
        if model.owed is not None:
            _fail(model, model.error)


def _write(weights: Weights, models: list[Model], stock: Callable[[], object]) -> None:
    worker = weights.worker
    try:
        weights.ranks.together(stock)
    except Agreed as error:
        # Also on the ranks that did not fail, which would wait for the rest.
        if worker._weight_update_active:
            with suppress(Exception):
                releases.end_transfer(worker)
        for model in models:
            model.loading().abandon()
            _fail(model, str(error))
        raise
    for model in () if worker._weight_update_active else models:
        if not model.refusal():
            model.digests = model.live_digests()


def _fail(model: Model, error: str | None) -> None:
    model.become(State.FAILED, error)
    model.mark()
