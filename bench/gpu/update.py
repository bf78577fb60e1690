"""An update from a trainer in another process, by the real transport, into the bench's model.

The trainer has no room for a second model, so it draws each tensor from its seed as it goes.
That time is included, and the engine's own checks are not.
"""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

import torch
from fastreload.checkpoint.catalog import Entry
from fastreload.client import sources, steps, transport
from fastreload.device import STAGING_BYTES, ipc
from fastreload.restore.shared import Inbox

from gpu import shapes
from gpu.methods import Method, Setup, Unavailable
from gpu.model import contents

_PATIENCE_SECONDS = 120


def _train(worker: Connection, nbytes: int, device: torch.device, by_gpu: bool) -> None:
    def step(name: str, **arguments: object) -> steps.Steps:
        worker.send((name, arguments))
        return {"ranks": [(yield worker.recv)]}

    if not by_gpu:
        ipc.is_on_gpu = lambda _: False
    target, draft = shapes.layout("dense", nbytes)
    parts = list(dict.fromkeys(target + draft))
    worker.send(contents(parts[0], device).nbytes)
    while worker.recv():
        pairs = sources.described((part.name, contents(part, device)) for part in parts)
        # Room for the embedding, which a real worker would take a few rows at a time.
        room = max(STAGING_BYTES, 2 * parts[0].nbytes + 128)
        steps.run(transport.share(step, pairs, room, may_change=False))
        worker.send(None)


class Update(Method):
    def __init__(self, setup: Setup, stack: ExitStack, nbytes: int, by_gpu: bool) -> None:
        super().__init__(setup)
        self._by_gpu, self._is_ready = by_gpu, False
        context = multiprocessing.get_context("spawn")
        self._trainer, theirs = context.Pipe()
        process = context.Process(target=_train, args=(theirs, nbytes, setup.pool.device, by_gpu))
        process.start()
        theirs.close()
        stack.callback(process.join)
        stack.callback(process.kill)

    def save(self) -> None:
        """Nothing is saved. The first sleep only waits for the trainer to have started."""
        self._is_ready = self._is_ready or bool(self._receive())

    def restore(self) -> None:
        self._trainer.send(True)
        for name, arguments in iter(self._receive, None):
            reply = {}
            if name == "attach":
                reader = str(os.getpid())
                inbox = Inbox(arguments["address"], arguments.get("handles", {}).get(reader))
                on_gpu = inbox.gpu is not None
                reply = {"reader": reader, "has_opened": inbox.has_opened, "on_gpu": on_gpu}
            elif arguments["on_gpu"] != self._by_gpu:
                raise Unavailable("CUDA IPC is refused; see the warning")
            for entry in (Entry(*listed) for listed in arguments.get("entries", ())):
                for model in self.setup.models:
                    model.load(entry.name, inbox.tensor(entry, self._by_gpu))
            self.setup.pool.synchronize()
            self._trainer.send(reply)

    def _receive(self) -> Any:
        if not self._trainer.poll(_PATIENCE_SECONDS):
            raise TimeoutError("the trainer does not answer")
        return self._trainer.recv()


def updates(setup: Setup, stack: ExitStack, nbytes: int) -> Iterator[tuple[str, Method]]:
    yield "update, host memory", Update(setup, stack, nbytes, by_gpu=False)
    if setup.pool.device.type == "cuda":
        yield "update, CUDA IPC", Update(setup, stack, nbytes, by_gpu=True)
