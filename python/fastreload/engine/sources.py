"""Asks vLLM's default loader where a model's checkpoint is."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import INDEX, Location, locate
from fastreload.errors import CheckpointError, sentence

_MISTRAL_INDEX = "consolidated.safetensors.index.json"
#: Formats whose files mean just what `--load-format auto` takes them to mean.
_PLAIN = ("auto", "hf", "safetensors", "mistral")
_SAME_FILES_AS_AUTO = ("fastreload", "dummy", "fastsafetensors", "instanttensor", "runai_streamer")


def default_config(load_config: Any) -> Any:
    """The default loader rejects other loaders' names and options."""
    config = copy.copy(load_config)
    config.model_loader_extra_config = {}
    if config.load_format not in _PLAIN:
        config.load_format = "auto"
    return config


def locations(model: torch.nn.Module, model_config: Any, load_config: Any) -> list[Location]:
    """Downloads what is not local. Only start-up needs to: a wake uses the same folders."""
    if load_config.load_format not in _PLAIN + _SAME_FILES_AS_AUTO:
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
    loader = DefaultModelLoader(default_config(load_config))
    return [_locate(loader, s) for s in (primary, *getattr(model, "secondary_weights", ()))]


def moved(sources: list[Location], path: str, download_dir: str | None) -> Catalog:
    """Another checkpoint, chosen by the same rules, in place of the first of `sources`."""
    new = locate(path, download_dir=download_dir)
    if not sources:
        return Catalog([new])
    old = sources[0].path
    return Catalog(
        [
            replace(source, path=new.path / source.path.relative_to(old))
            if source.path.is_relative_to(old)
            else source
            for source in sources
        ]
    )


def _locate(loader: DefaultModelLoader, source: Any) -> Location:
    patterns, folder = source.allow_patterns_overrides, Path(source.model_or_path)
    if folder.is_dir():
        # Listed by us, whose errors name the file at fault.
        folder /= source.subfolder or ""
        form = loader.load_config.load_format
        is_mistral = form == "mistral" or (
            form == "auto" and any(folder.glob("consolidated*.safetensors"))
        )
        index = _MISTRAL_INDEX if is_mistral else INDEX
    else:
        try:
            found = loader._prepare_weights(
                source.model_or_path, source.subfolder, source.revision, False, patterns
            )
        except Exception as error:
            raise CheckpointError(
                f"{source.model_or_path!r} cannot be fetched ({sentence(error)}); check the name."
            ) from error
        folder, index = Path(found[0]), found[3]
    ours = tuple(pattern for pattern in patterns or () if pattern.endswith(".safetensors"))
    return Location(folder.absolute(), index, ours, source.prefix)
