"""What the tests do inside a worker: look at it, write to it as a trainer would, and hurt it."""

import gc
import os
import resource
import signal
import zlib
from pathlib import Path

import torch
from fastreload import WorkerExtension
from fastreload.bench.machine import memory_bytes
from fastreload.bench.probe import Probe
from safetensors.torch import load_file


class Tools(Probe):
    def discard_as(self, mode):
        self.sleep_mode_backend.mode = mode

    def overwrite(self, part, seed, role="target"):
        """Writes every parameter with `part` in its name, behind the back of every loader."""
        model = self.get_model() if role == "target" else self.get_draft_model()
        for name, parameter in model.named_parameters():
            if part in name:
                generator = torch.Generator().manual_seed(zlib.crc32(f"{name}{seed}".encode()))
                parameter.data.copy_(torch.rand(parameter.shape, generator=generator) + 1)

    def load_as_trainer(self, file, part=""):
        for name, tensor in load_file(file).items():
            if part in name:
                self.get_model().load_weights([(name, tensor)])

    def break_loading(self, rank, after):
        """The target's next `load_weights` that writes anything fails after so many tensors."""
        model = self.get_model()
        stock = model.load_weights

        def some_of(pairs):
            for number, pair in enumerate(pairs):
                if number == after:
                    raise OSError("the loader broke")
                yield pair

        def load_weights(pairs):
            if all(parameter.is_meta for parameter in model.parameters()):
                return stock(pairs)
            del model.load_weights
            return stock(some_of(pairs))

        if rank % self.parallel_config.world_size == self.rank:
            model.load_weights = load_weights

    def fill_disk(self, rank, is_full):
        """A limit on file size fails a write as a full disk does."""
        if rank % self.parallel_config.world_size == self.rank:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            unlimited = resource.RLIM_INFINITY
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (1 << 18 if is_full else unlimited, unlimited)
            )

    def usage(self):
        gc.collect()
        return {
            "files": len(list(Path("/proc/self/fd").iterdir())),
            "maps": Path("/proc/self/maps").read_text().count(".safetensors"),
            "memory": memory_bytes(os.getpid(), "RssAnon"),
        }


class Extended(Tools, WorkerExtension):
    """As a framework's own extension inherits the mixin."""
