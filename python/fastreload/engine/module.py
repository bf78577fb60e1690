"""The target and the drafter of a vLLM worker, as the `Module` of `worker/engine.py`."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatch
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import use_workspace_lane

from fastreload.engine import loader
from fastreload.engine.layers import Layers, held_tensors
from fastreload.engine.pool import Pool
from fastreload.engine.support import LM_HEAD, find
from fastreload.restore.storages import address
from fastreload.worker.engine import Module, Role


def find_modules(worker: Any, pool: Pool, since_ns: int) -> list[Module]:
    """Call it just after the models have loaded, which they began to do at `since_ns`."""
    roles = [Role.TARGET] + [Role.DRAFT] * (worker.get_draft_model() is not None)
    return [_Module(worker, role, pool, since_ns) for role in roles]


class _Module:
    def __init__(self, worker: Any, role: Role, pool: Pool, since_ns: int) -> None:
        self._worker, self.role, self._pool = worker, role, pool
        self._model: torch.nn.Module = worker.get_model()
        self._config, load_config, self._has_freed = worker.model_config, worker.load_config, False
        if role is Role.DRAFT:
            speculative = worker.vllm_config.speculative_config
            self._model, self._config = worker.get_draft_model(), speculative.draft_model_config
            load_config = get_draft_load_config(worker.vllm_config)
            self._has_freed = getattr(speculative, "prefill_context_kv_only", False)
        self.origin = loader.origin(self._model, self._config, load_config, since_ns)
        # What comes later, as the KV cache does, wakes under another tag.
        self._others = [(table, name) for table, name, t in held_tensors(self._model) if t.numel()]

    def parameters(self) -> dict[str, torch.Tensor]:
        return dict(self._model.named_parameters(remove_duplicate=False))

    def other_tensors(self) -> list[torch.Tensor]:
        found = (table.get(name) for table, name in self._others if name != "kv_cache")
        return [tensor for tensor in found if isinstance(tensor, torch.Tensor)]

    def buffers(self) -> dict[str, torch.Tensor]:
        return {
            f"{prefix}.{name}".lstrip("."): buffer
            for prefix, layer in self._model.named_modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if name not in layer._non_persistent_buffers_set and not buffer.is_meta
        }

    def spared(self) -> set[str]:
        worker, blocks = self._worker, self._pool.blocks()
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
        config, device = self._config, self._worker.device
        with self._context():
            return Layers(self._model, borrowed, self._has_freed, self._context, config, device)

    @contextmanager
    def _context(self) -> Iterator[None]:
        """Set up what vLLM does around this model's `load_weights`."""
        worker, runner = self._worker, self._worker.model_runner
        with torch.no_grad(), ExitStack() as stack:
            stack.enter_context(set_current_vllm_config(worker.vllm_config))
            stack.enter_context(set_default_torch_dtype(self._config.dtype))
            if self.role is Role.DRAFT:
                if hasattr(runner, "draft_context"):
                    stack.enter_context(runner.draft_context())
                else:
                    lane = getattr(runner, "_draft_workspace_lane", 0)
                    stack.enter_context(use_workspace_lane(lane))
                if lm_head := find(LM_HEAD):
                    # A quantized copy of the target's head is derived, not loaded.
                    lm_head.share_source_lm_heads(self._model)
                    stack.callback(lm_head.restore_quantized_lm_heads, self._model, refresh=False)
            yield
