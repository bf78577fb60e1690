"""The target and the drafter of a vLLM worker, as the `Module` of `worker/engine.py`."""

import re
from collections import ChainMap
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fastreload.checkpoint.files import on_disk
from fastreload.engine import loader as loaders
from fastreload.engine.fit import Fit
from fastreload.engine.internals import (
    get_draft_load_config,
    lm_head,
    set_current_vllm_config,
    set_default_torch_dtype,
)
from fastreload.engine.layers import Layers, held_tensors
from fastreload.errors import CheckpointError
from fastreload.restore.storages import address
from fastreload.worker.engine import Fitted, Module, Role
from fastreload.worker.origin import Origin

#: A kernel's working memory changes with every step, and is told by its name or its size.
_SCRATCH, _MOST_DERIVED_BYTES = re.compile("workspace|scratch|buffer|cache"), 1 << 20


def find_modules(worker: Any, since_ns: int) -> list[Module]:
    """Call it just after the models have loaded, which they began to do at `since_ns`."""
    roles = [Role.TARGET] + [Role.DRAFT] * (worker.get_draft_model() is not None)
    return [_Module(worker, role, since_ns) for role in roles]


class _Module:
    """One of a worker's models, with the configuration that it was loaded by."""

    def __init__(self, worker: Any, role: Role, since_ns: int) -> None:
        self._worker, self.role = worker, role
        self._model: torch.nn.Module = worker.get_model()
        self._model_config, load_config, self._has_freed = (
            worker.model_config,
            worker.load_config,
            False,
        )
        if role is Role.DRAFT:
            speculative_config = worker.vllm_config.speculative_config
            self._model = worker.get_draft_model()
            self._model_config = speculative_config.draft_model_config
            load_config = get_draft_load_config(worker.vllm_config)
            self._has_freed = speculative_config.prefill_context_kv_only
        self.origin = loaders.origin(self._model, self._model_config, load_config, since_ns)
        model_config = self._model_config
        # One rank is enough for the tokenizer, which takes a while to load.
        has_text = role is Role.TARGET and not (worker.rank or model_config.skip_tokenizer_init)
        self._fit = Fit(
            model_config,
            _settings_folder(self.origin),
            dtype=getattr(worker.model_config, "_fastreload_dtype", "auto"),
            has_text=has_text,
        )
        # What comes later, as the KV cache does, wakes under another tag.
        self._others = [(table, name) for table, name, t in held_tensors(self._model) if t.numel()]

    def parameters(self) -> dict[str, torch.Tensor]:
        return dict(self._model.named_parameters(remove_duplicate=False))

    def other_tensors(self) -> list[torch.Tensor]:
        found = (table.get(name) for table, name in self._others if name != "kv_cache")
        return [tensor for tensor in found if isinstance(tensor, torch.Tensor)]

    def buffers(self) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        for prefix, layer in self._model.named_modules():
            own = layer.named_buffers(recurse=False)
            held = {name: t for name, t in own if name not in layer._non_persistent_buffers_set}
            held |= _kernels_values("quant_method", getattr(layer, "quant_method", None))
            found |= {
                f"{prefix}.{name}".lstrip("."): t for name, t in held.items() if not t.is_meta
            }
        return found

    def check_fit(self, place: Path, is_served: bool = False) -> Fitted:
        return self._fit.check(place, is_served=is_served)

    def spared(self) -> set[str]:
        worker, blocks = self._worker, _pooled_blocks(self._worker)
        patterns = worker.model_config.sleep_preserve_parameter_names
        prefix = "draft." * (self.role is Role.DRAFT)
        # An alias that is made from a pointer may start inside a block.
        spans = [range(start, start + nbytes) for start, nbytes in blocks.items()]
        return {
            name
            for name, parameter in self.parameters().items()
            if parameter.device.type != worker.device.type
            or any(fnmatch(prefix + name, pattern) for pattern in patterns)
            or (
                blocks
                and (at := address(parameter)) not in blocks
                and all(at not in s for s in spans)
            )
        }

    def layers(self, borrowed: Collection[int]) -> Layers:
        config, device = self._model_config, self._worker.device
        with self._context():
            return Layers(self._model, borrowed, self._has_freed, self._context, config, device)

    @contextmanager
    def _context(self) -> Iterator[None]:
        """Set up what vLLM does around this model's `load_weights`."""
        worker = self._worker
        with torch.no_grad(), ExitStack() as stack:
            stack.enter_context(set_current_vllm_config(worker.vllm_config))
            stack.enter_context(set_default_torch_dtype(self._model_config.dtype))
            if self.role is Role.DRAFT:
                stack.enter_context(worker.model_runner.draft_context())
                # A quantized copy of the target's head is derived, not loaded.
                lm_head.share_source_lm_heads(self._model)
                stack.callback(lm_head.restore_quantized_lm_heads, self._model, refresh=False)
            yield


def _settings_folder(origin: Origin) -> Path:
    with suppress(CheckpointError):
        return origin.place or on_disk(*origin.name, origin.download_dir).path
    return Path(origin.name[0])


def _kernels_values(name: str, holder: object, depth: int = 4) -> dict[str, torch.Tensor]:
    """Return the floats that a layer's kernel keeps on objects of its own, such as scales."""
    if isinstance(holder, torch.Tensor):
        is_value = holder.is_floating_point() and not isinstance(holder, torch.nn.Parameter)
        is_scratch = holder.nbytes > _MOST_DERIVED_BYTES or _SCRATCH.search(name)
        return {name: holder} if is_value and not is_scratch else {}
    if not depth or isinstance(holder, torch.nn.Module | type | ModuleType):
        return {}
    inner = getattr(holder, "__dict__", {}).items()
    found = (_kernels_values(f"{name}.{key}", value, depth - 1) for key, value in inner)
    return dict(ChainMap(*found))


def _pooled_blocks(worker: Any) -> dict[int, int]:
    """Return the size of each allocation that a sleep frees, by its address.

    It is empty if the sleep backend does not show its pool, as one from another package may not.
    """
    sleep_backend = worker.model_config.enable_sleep_mode and worker.sleep_mode_backend
    shows_pool = hasattr(sleep_backend, "_get_allocator")
    memory_allocator = shows_pool and sleep_backend._get_allocator()
    return {
        block["address"]: block["size"]
        for pool, _ in getattr(memory_allocator, "allocator_and_pools", {}).get("weights", ())
        for segment in pool.snapshot()
        for block in segment["blocks"]
        if block["state"] != "inactive"
    }
