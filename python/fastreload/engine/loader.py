"""`--load-format fastreload`: start-up through the Rust core."""

import time
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from fastreload import device as devices
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.split import is_draft_name
from fastreload.engine import sources
from fastreload.engine.options import Options
from fastreload.errors import CheckpointError
from fastreload.restore.stream import Feed, stream

#: The very files that each model was loaded from.
CATALOGS: WeakKeyDictionary[torch.nn.Module, Catalog] = WeakKeyDictionary()


class Loader(DefaultModelLoader):
    def __init__(self, load_config: Any) -> None:
        self._options = Options.parse(load_config.model_loader_extra_config)
        super().__init__(sources.default_config(load_config))

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        # Some models read their tensors only after the stream has ended.
        if model in CATALOGS and not CATALOGS[model].core.is_intact():
            raise CheckpointError(f"{CATALOGS[model]} changed while it was loading; start again.")

    def get_all_weights(
        self, model_config: Any, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        self.counter_before_loading_weights = time.perf_counter()
        config = get_current_vllm_config()
        catalog = Catalog(sources.locations(model, model_config, self.load_config))
        CATALOGS.setdefault(model, catalog)
        where = torch.device(self.load_config.device or config.device_config.device)
        device = devices.choose(where, self._options.limits(config))
        # Not "copy": device scratch taken now would land in the pool of the weights.
        feed = Feed(catalog, self._likely_reads(catalog, model, model_config, config), "slice")
        with stream([feed], device) as [pairs]:
            experts = self.local_expert_ids
            yield from (pair for pair in pairs if not should_skip_weight(pair[0], experts))

    def _likely_reads(
        self, catalog: Catalog, model: torch.nn.Module, model_config: Any, config: Any
    ) -> list[int]:
        layers = getattr(config.model_config.hf_text_config, "num_hidden_layers", None)
        speculative = config.speculative_config
        is_draft = speculative is not None and model_config is speculative.draft_model_config
        # Only an MTP drafter shares a checkpoint.
        is_whole = is_draft and speculative.method != "mtp"
        is_unused = getattr(model, "is_unused_checkpoint_weight", lambda _: False)
        return [
            number
            for number, (name, *_) in enumerate(catalog.entries)
            if (is_whole or is_draft_name(name, layers) == is_draft)
            and not is_unused(name)
            and not should_skip_weight(name, self.local_expert_ids)
        ]
