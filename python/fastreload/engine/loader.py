"""`--load-format fastreload`, and the search for the files that any load format has read."""

import copy
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from fastreload import device as devices
from fastreload import machine
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import INDEX, MISTRAL_CONFIG, MISTRAL_INDEX, Location, on_disk
from fastreload.checkpoint.names import is_draft_name
from fastreload.engine import internals
from fastreload.engine.internals import (
    DefaultModelLoader,
    file_or_path_exists,
    get_current_vllm_config_or_none,
    should_skip_weight,
)
from fastreload.errors import CheckpointError, sentence
from fastreload.options import LOAD_FORMAT, Options
from fastreload.restore.stream import Feed, stream
from fastreload.worker.origin import Origin

#: The default loader's formats, and the index that each insists on.
_INDEXES = {"auto": None, "hf": INDEX, "safetensors": INDEX, "mistral": MISTRAL_INDEX}
_SAME_FILES_AS_AUTO = (LOAD_FORMAT, "dummy", "fastsafetensors", "instanttensor", "runai_streamer")

#: The very files that each model was first loaded from, until `origin` takes them.
_CATALOGS: WeakKeyDictionary[torch.nn.Module, Catalog | None] = WeakKeyDictionary()


class Loader(DefaultModelLoader):
    """A framework may also use it on a running model, with no configuration set."""

    def __init__(self, load_config: Any) -> None:
        self._own_config = load_config
        self._options = Options.parse(load_config.model_loader_extra_config)
        super().__init__(_for_default_loader(load_config))
        internals.check(loader=self)

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        # Some models read their tensors only after the stream has ended.
        if (catalog := _CATALOGS.get(model)) and not catalog.core.may_be_intact():
            raise CheckpointError(f"{catalog} changed while it was loading; start again.")

    def get_all_weights(
        self, model_config: Any, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        self.counter_before_loading_weights = time.perf_counter()
        vllm_config, experts = get_current_vllm_config_or_none(), self.local_expert_ids
        catalog = Catalog(_locations(model, model_config, self._own_config))
        _CATALOGS.setdefault(model, catalog)
        limits = limits_of(self._options, vllm_config)
        likely = _likely_reads(catalog, model, model_config, vllm_config)
        reads = [n for n in likely if not should_skip_weight(catalog.entries[n].name, experts)]
        where = self.load_config.device or (
            vllm_config.device_config.device if vllm_config else "cpu"
        )
        # The tensors stay on the host: device scratch taken now would land in the weights' pool.
        with stream([Feed(catalog, reads)], devices.choose(torch.device(where), limits)) as [pairs]:
            yield from (pair for pair in pairs if not should_skip_weight(pair[0], experts))


def limits_of(options: Options, vllm_config: Any) -> devices.Limits:
    local_ranks = _local_ranks(vllm_config.parallel_config) if vllm_config else 1
    return devices.Limits(options.staging_bytes, local_ranks, options.threads)


def _local_ranks(parallel_config: Any) -> int:
    """Count the workers on this host, which share its cores and its page cache."""
    if parallel_config.distributed_executor_backend == "external_launcher":
        # Its world includes the replicas and the other hosts. torchrun says how many are here.
        if (here := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal():
            return max(int(here), 1)
        ranks = parallel_config.local_world_size
    elif parallel_config.data_parallel_size > 1 or parallel_config.enable_elastic_ep:
        ranks = parallel_config.local_world_size * max(parallel_config.data_parallel_size_local, 1)
    else:
        # A replica of a dense model is told that it is alone. Only this field keeps the count.
        ranks = parallel_config.local_world_size * (parallel_config.elastic_ep_max_dp_size or 1)
    # Under Ray those counts include other hosts, but each rank here has a GPU of its own.
    return int(min(ranks, machine.gpus() or ranks))


def origin(model: torch.nn.Module, model_config: Any, load_config: Any, since_ns: int) -> Origin:
    """Call it just after the model has loaded, which it began to do at `since_ns`."""
    catalog, _CATALOGS[model] = _CATALOGS.get(model), None
    found = Origin((model_config.model, model_config.revision), load_config.download_dir, catalog)
    found.is_certain, found.is_real = bool(catalog), load_config.load_format != "dummy"
    if not catalog:
        # vLLM has loaded the model its own way. A reload reports what is wrong.
        with suppress(CheckpointError):
            if found.is_real or Path(model_config.model).is_dir():
                found.catalog = Catalog(_locations(model, model_config, load_config))
            else:
                # A dummy start is there to avoid a download.
                found.catalog = Catalog([on_disk(*found.name, found.download_dir)])
            found.is_certain = found.is_real and found.catalog.last_changed_ns() < since_ns
    configured = Path(getattr(model_config, "_fastreload_place", model_config.model)).resolve()
    if configured.is_dir() and not (found.place or configured).is_relative_to(configured):
        raise CheckpointError(
            f"{model_config.model!r} led to {str(configured)!r} when its configuration was read, "
            f"and now leads to {str(found.place)!r}; start again."
        )
    return found


def _likely_reads(catalog: Catalog, model: Any, model_config: Any, vllm_config: Any) -> list[int]:
    target = vllm_config.model_config if vllm_config else model_config
    layers = getattr(target.hf_text_config, "num_hidden_layers", None)
    speculative_config = vllm_config and vllm_config.speculative_config
    is_draft = (
        speculative_config is not None and model_config is speculative_config.draft_model_config
    )
    # Only an MTP drafter shares a checkpoint.
    is_whole = is_draft and speculative_config.method != "mtp"
    is_unused = getattr(model, "is_unused_checkpoint_weight", lambda _: False)
    return [
        number
        for number, (name, *_) in enumerate(catalog.entries)
        if (is_whole or is_draft_name(name, layers) == is_draft) and not is_unused(name)
    ]


def _for_default_loader(load_config: Any) -> Any:
    """The default loader rejects other loaders' names and options."""
    load_config = copy.copy(load_config)
    load_config.model_loader_extra_config = {}
    if load_config.load_format not in _INDEXES:
        load_config.load_format = "auto"
    return load_config


def _locations(model: torch.nn.Module, model_config: Any, load_config: Any) -> list[Location]:
    """This downloads what is not local. Only start-up needs to: a wake uses the same folders."""
    if load_config.load_format not in (*_INDEXES, *_SAME_FILES_AS_AUTO):
        raise CheckpointError(
            f"fastreload cannot read load format {load_config.load_format!r}; use a plain "
            "safetensors checkpoint."
        )
    if model_config.quantization == "torchao":
        raise CheckpointError("fastreload cannot read torchao checkpoints; use another format.")
    primary = DefaultModelLoader.Source(
        model_config.model,
        model_config.revision,
        allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
    )
    return [_locate(load_config, s) for s in (primary, *getattr(model, "secondary_weights", ()))]


def _locate(load_config: Any, source: Any) -> Location:
    """vLLM takes any `consolidated*.safetensors`. Our format does so only as `inspect` would."""
    name, patterns = source.model_or_path, source.allow_patterns_overrides
    is_ours, load_config = load_config.load_format == LOAD_FORMAT, _for_default_loader(load_config)
    folder, index = Path(name, source.subfolder or ""), _INDEXES[load_config.load_format]
    if Path(name).is_dir():
        # Listed by us, whose errors name the file at fault.
        if not (index or is_ours) and any(folder.glob("consolidated*.safetensors")):
            index = MISTRAL_INDEX
    else:
        try:
            if is_ours and not file_or_path_exists(name, MISTRAL_CONFIG, source.revision):
                load_config.load_format = "hf"
            loader = DefaultModelLoader(load_config)
            found = loader._prepare_weights(
                name, source.subfolder, source.revision, False, patterns
            )
        except Exception as error:
            raise CheckpointError(
                f"{name!r} cannot be fetched ({sentence(error)}); check the name."
            ) from error
        folder, index = Path(found[0]), found[3]
    ours = tuple(pattern for pattern in patterns or () if pattern.endswith(".safetensors"))
    return Location(folder.resolve(), index, ours, source.prefix)
