"""`fastreload_reload` and `reload_weights`: which checkpoint goes to which model, if any."""

import os
from collections.abc import Callable

import torch

from fastreload.engine import foreign, releases, stream
from fastreload.engine.model import State
from fastreload.engine.report import Outcome
from fastreload.engine.state import Weights
from fastreload.errors import WakeError


def from_disk(
    weights: Weights, models: object, path: object, draft_path: object, route: object
) -> Outcome:
    """Loads the checkpoints as they are now. A worker that replays skips what it holds."""
    ranks, worker = weights.ranks, weights.worker
    paths = ranks.together(lambda: _paths(weights, models, path, draft_path, route))
    jobs = ranks.together(lambda: _jobs(weights, paths))
    may_skip = weights.replays and route == "auto"
    stale = ranks.together(lambda: [job for job in jobs if not (may_skip and _is_loaded(job))])
    roles = ranks.union([job.model.role for job in stale])
    if not roles:
        return Outcome(weights.reports.last_route, verified=True)
    jobs = [job for job in jobs if job.model.role in roles]
    outcome = stream.run(jobs, worker, ranks, weights.device)
    if "target" in roles and paths["target"]:
        config = worker.model_config
        config.model, config.model_weights, config.revision = paths["target"], "", None
    return outcome


def as_vllm_does(
    weights: Weights,
    pairs: object,
    path: str | None,
    is_checkpoint_format: bool,
    stock: Callable[..., None],
) -> None:
    """Also covers the drafter. vLLM itself still loads tensors, and files that we cannot read."""
    target, ranks, models = weights.models[0], weights.ranks, "all"
    if pairs is not None or not is_checkpoint_format or not target.origin.locations:
        foreign.reload(weights, lambda: stock(pairs, path, is_checkpoint_format))
        if not ranks.union([model.role for model in weights.models[1:] if model.refusal()]):
            return
        models, path = "draft", path if weights.is_mtp and pairs is None else None
    with weights.reports.recording("reload") as outcome:
        outcome.add(from_disk(weights, models, path, None, "auto"))


def _paths(
    weights: Weights, models: object, path: object, draft_path: object, route: object
) -> dict[str, str | None]:
    """For each role to load, the checkpoint to switch to."""
    if models not in ("all", "target", "draft"):
        raise WakeError(f'models must be "all", "target" or "draft", not {models!r}.')
    if route not in ("auto", "stream"):
        raise WakeError(f'route must be "auto" or "stream", not {route!r}.')
    if not all(isinstance(given, str | os.PathLike | None) for given in (path, draft_path)):
        raise WakeError("path and draft_path must each be a path or a Hub id.")
    if path is not None and models == "draft" and not weights.is_mtp:
        raise WakeError("path names the target's checkpoint; give the drafter's as draft_path.")
    if draft_path is not None and (models == "target" or not weights.has_drafter):
        raise WakeError("draft_path was given, but no drafter is being loaded; leave it out.")
    if draft_path is None and weights.is_mtp:
        draft_path = path
    paths = {"target": path, "draft": draft_path}
    return {r: p if p is None else str(p) for r, p in paths.items() if models in (r, "all")}


def _jobs(weights: Weights, paths: dict[str, str | None]) -> list[stream.Job]:
    weights.check_mapped()
    weights.check_idle()
    releases.validate_reload(weights.models[0].module)
    jobs: list[stream.Job] = []
    for model in weights.models:
        if model.role in paths:
            model.follow_storages()
            catalog = model.origin.on_disk(model.module, paths[model.role])
            if jobs and catalog.is_same(jobs[0].catalog):
                catalog = jobs[0].catalog
            is_same = model.origin.is_certain and model.origin.is_from(catalog)
            jobs.append(stream.Job(model, catalog, must_match=is_same))
    return jobs


def _is_loaded(job: stream.Job) -> bool:
    model = job.model
    if model.state is not State.VALID or not job.must_match:
        return False
    model.digests = model.live_digests()
    return torch.equal(model.digests, model.loaded_digests)
