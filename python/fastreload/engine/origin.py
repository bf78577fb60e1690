"""The checkpoint that a model was loaded from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location
from fastreload.engine import sources
from fastreload.engine.loader import CATALOGS
from fastreload.errors import CheckpointError


@dataclass
class Origin:
    #: vLLM's `ModelConfig` and `LoadConfig` for this model.
    config: Any
    load_config: Any
    locations: list[Location] = field(default_factory=list)
    #: `None` if the model came from files that fastreload cannot read.
    catalog: Catalog | None = None
    #: Whether the weights are known to have come from these very bytes.
    is_certain: bool = False
    #: Whether the weights came from any checkpoint at all.
    is_real: bool = True

    @classmethod
    def find(cls, model: torch.nn.Module, config: Any, load_config: Any, since_ns: int) -> "Origin":
        """Call it just after the model has loaded, which it began to do at `since_ns`."""
        if catalog := CATALOGS.pop(model, None):
            return cls(config, load_config, list(catalog.locations), catalog, is_certain=True)
        origin = cls(config, load_config, is_real=load_config.load_format != "dummy")
        try:
            # A dummy start is there to avoid a download.
            if origin.is_real or Path(config.model).is_dir():
                origin.locations = sources.locations(model, config, load_config)
                origin.catalog = Catalog(origin.locations)
                origin.is_certain = origin.is_real and origin.catalog.last_changed_ns() < since_ns
        except CheckpointError:
            pass  # vLLM has loaded the model its own way. A reload reports what is wrong.
        return origin

    def on_disk(self, model: torch.nn.Module, path: str | None = None) -> Catalog:
        """The checkpoint as it is now, or the one at `path`."""
        if path is not None:
            return sources.moved(self.locations, path, self.load_config.download_dir)
        if self.catalog:
            return self.catalog.reopened()
        return Catalog(self.locations or sources.locations(model, self.config, self.load_config))

    def as_loaded(self, model: torch.nn.Module) -> Catalog:
        """The files that were loaded, even if deleted since; failing that, what is on disk."""
        return (
            self.catalog if self.catalog and self.catalog.core.is_intact() else self.on_disk(model)
        )

    def is_from(self, catalog: Catalog) -> bool:
        return catalog.is_same(self.catalog)

    def move_to(self, catalog: Catalog) -> None:
        self.locations, self.catalog = list(catalog.locations), catalog
        self.is_certain = self.is_real = True
