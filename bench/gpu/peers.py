"""Other loaders. Each tensor is copied before the next is asked for, so none has to clone it."""

from collections.abc import Callable, Iterator

import torch

_Pairs = Iterator[tuple[str, torch.Tensor]]
Read = Callable[[list[str], torch.device], _Pairs]


def _safetensors(paths: list[str], device: torch.device) -> _Pairs:
    from safetensors import safe_open

    for path in paths:
        # On the file's own pages, from which the loader's copy is the only one.
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                yield name, file.get_tensor(name)


def _runai(paths: list[str], device: torch.device) -> _Pairs:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(paths, owned=False)
        yield from streamer.get_tensors()


def _fastsafetensors(paths: list[str], device: torch.device) -> _Pairs:
    from fastsafetensors.parallel_loader import ParallelLoader

    loader = ParallelLoader(
        None,
        paths,
        use_tqdm_on_load=False,
        device=str(device),
        nogds=device.type != "cuda",
        accumulate_resident=False,
        borrowed_tensors=True,
    )
    try:
        yield from loader.iterate_weights()
    finally:
        loader.close()


def _instanttensor(paths: list[str], device: torch.device) -> _Pairs:
    from instanttensor import safe_open

    if device.type != "cuda":
        raise RuntimeError("it needs a CUDA device")
    with safe_open(paths, "pt", device, copy=False) as file:
        yield from file.tensors()


PEERS: dict[str, Read] = {
    "safetensors": _safetensors,
    "Run:ai Model Streamer": _runai,
    "fastsafetensors": _fastsafetensors,
    "InstantTensor": _instanttensor,
}
