"""A buffer on a GPU that other processes on the host read, through torch's CUDA IPC."""

import secrets
from collections.abc import Collection
from typing import Any

import torch
from torch.multiprocessing import reductions

#: Only numbers, bytes and strings, so that it crosses vLLM's RPC with no pickle.
Handle = dict[str, Any]

#: The arguments of `rebuild_cuda_tensor` that follow the device, in its order.
_FIELDS = (
    *("storage_handle", "storage_size_bytes", "storage_offset_bytes", "requires_grad"),
    *("ref_counter_handle", "ref_counter_offset", "event_handle", "event_sync_required"),
)
_FIRST_FIELD = 7


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


class Buffer:
    """The trainer's side."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.data = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self._device = self.data.device
        self._handles: dict[str, Handle] = {}

    def export(self, readers: Collection[str]) -> dict[str, Handle]:
        """Make a handle for each reader, since torch counts one release for each handle."""
        # On some machines one GPU reads another's memory wrongly, with no error.
        token = secrets.token_bytes(min(len(self.data), 32))
        self.data[: len(token)] = torch.tensor(list(token), dtype=torch.uint8, device="cpu")
        self.synchronize()
        facts = {"uuid": _uuid(self._device.index), "nbytes": len(self.data), "token": token}
        for reader in readers:
            arguments = reductions.reduce_tensor(self.data)[1][_FIRST_FIELD:]
            self._handles[reader] = facts | dict(zip(_FIELDS, arguments, strict=True))
        return dict(self._handles)

    def settle(self, opened_by: Collection[str]) -> None:
        """Release the handles that nobody opened, for which torch would keep the memory."""
        handles, self._handles = self._handles, {}
        for reader in handles.keys() - opened_by:
            counter = handles[reader]["ref_counter_handle"], handles[reader]["ref_counter_offset"]
            torch.TypedStorage._release_ipc_counter(*counter, device=self._device.index)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def close(self) -> None:
        """Give the memory back to the driver, where the KV cache that wakes next can get it."""
        del self.data
        with torch.cuda.device(self._device):
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()


def open_buffer(handle: Handle) -> torch.Tensor:
    """Map the buffer on this process's current GPU, or raise.

    A buffer on another GPU is read as peer memory. To open it there would leave a context,
    with its device memory, on the trainer's GPU for each rank.
    """
    if not torch.cuda.is_initialized():
        raise RuntimeError("the worker uses no GPU")
    own, visible = torch.cuda.current_device(), list(map(_uuid, range(torch.cuda.device_count())))
    if handle["uuid"] not in visible:
        raise RuntimeError("the trainer's GPU is hidden from the worker")
    there = visible.index(handle["uuid"])
    if there != own and not torch.cuda.can_device_access_peer(own, there):
        raise RuntimeError("the worker's GPU cannot read the trainer's")
    data: torch.Tensor = reductions.rebuild_cuda_tensor(
        *(torch.Tensor, (handle["nbytes"],), (1,), 0, torch.TypedStorage, torch.uint8, own),
        *(handle[field] for field in _FIELDS),
    )
    return data


def check(data: torch.Tensor, handle: Handle) -> None:
    """Raise unless a kernel reads from the opened buffer what the trainer wrote there."""
    if bytes((data[: len(handle["token"])] + 0).tolist()) != handle["token"]:
        raise RuntimeError("the worker reads other bytes than the trainer wrote")
