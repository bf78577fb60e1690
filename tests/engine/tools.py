"""What the tests do inside a worker: look at it, write to it as a trainer would, and hurt it."""

import copy
import gc
import os
import resource
import signal
import time
import zlib
from contextlib import suppress
from pathlib import Path

import torch
from engine.harsh import Harsh
from fastreload import WorkerExtension
from fastreload.bench.machine import memory_bytes
from fastreload.bench.probe import Probe, fingerprint
from safetensors.torch import load_file


class Tools(Probe, Harsh):
    def probe_everything(self):
        hidden = {name: (digest, 0, 0) for name, digest in self.probe_unregistered().items()}
        return self.probe_tensors() | hidden

    def load_by_configured_loader(self, folder):
        """As a framework does, with no configuration of vLLM's set."""
        from vllm.model_executor.model_loader import get_model_loader

        config, model = copy.copy(self.model_config), self.get_model()
        config.model = folder
        model.load_weights(get_model_loader(self.load_config).get_all_weights(config, model))

    def gather_text(self, lengths):
        """What this rank learns, if each one gives a text of its length."""
        from fastreload.engine.gathering import gather

        return gather(str(self.rank) * lengths[self.rank], across_engines=False)

    def open_files(self):
        links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
        return [str(link.readlink()) for link in links if link.is_symlink()]

    def probe_attributes(self):
        """The hash of each tensor that is a plain attribute."""
        return {
            f"{prefix}.{name}": fingerprint(value)[:1]
            for prefix, module in self.get_model().named_modules()
            for name, value in vars(module).items()
            if isinstance(value, torch.Tensor) and name != "kv_cache"
        }

    def hold_scales(self, scale):
        """Acts as if CUDA graphs had captured this scale for the KV cache, or none at all."""
        from fastreload.engine.adapter import _float_scales

        self._fastreload.engine._captured = scale and [
            each and scale for each in _float_scales(self)
        ]

    def discard_as(self, mode):
        self.sleep_mode_backend.mode = mode

    def overwrite(self, part, seed, role="target"):
        """Writes every parameter with `part` in its name, behind the back of every loader."""
        model = self.get_model() if role == "target" else self.get_draft_model()
        for name, parameter in model.named_parameters():
            if part in name:
                generator = torch.Generator().manual_seed(zlib.crc32(f"{name}{seed}".encode()))
                parameter.data.copy_(torch.rand(parameter.shape, generator=generator) + 1)

    def overwrite_apart(self, seed):
        """Other values on each rank, or one with a full disk could adopt another's image."""
        self.overwrite("", (seed, self.parallel_config.data_parallel_index, self.rank))

    def load_as_trainer(self, file, part=""):
        for name, tensor in load_file(file).items():
            if part in name:
                self.get_model().load_weights([(name, tensor)])

    def load_in_buckets(self, file, part):
        pairs = [pair for pair in load_file(file).items() if part in pair[0]]
        for first in range(0, len(pairs), 5):
            self.get_model().load_weights(pairs[first : first + 5])

    def reload_some(self, file, count):
        """vLLM's own reload, from a trainer that goes away after so many tensors."""

        def pairs():
            yield from list(load_file(file).items())[:count]
            raise ConnectionError("the trainer has gone")

        self.reload_weights(pairs())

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

        if self._has_rank(rank):
            model.load_weights = load_weights

    def fill_disk(self, rank, is_full):
        """A limit on file size fails a write as a full disk does."""
        if self._has_rank(rank):
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            unlimited = resource.RLIM_INFINITY
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (1 << 18 if is_full else unlimited, unlimited)
            )

    def break_reads(self, rank, file, is_broken):
        """Every descriptor of the file becomes one that cannot be read."""
        for link in list(Path("/proc/self/fd").iterdir()) if self._has_rank(rank) else ():
            with suppress(FileNotFoundError):
                if link.readlink() == Path(file):
                    other = os.open(file, os.O_WRONLY if is_broken else os.O_RDONLY)
                    os.dup2(other, int(link.name), inheritable=False)
                    os.close(other)

    def die_in_wake(self, rank):
        if self._has_rank(rank):
            self._fastreload.device.replay = lambda _: os.kill(os.getpid(), signal.SIGKILL)

    def die_in_save(self, rank):
        """Kills the whole engine instead of saving, once another rank has a new image."""
        store = self._fastreload.saves.store
        old = set(store.folder.glob("*.safetensors"))

        def save(*_):
            while old.issuperset(store.folder.glob("*.safetensors")):
                time.sleep(0.01)
            os.killpg(0, signal.SIGKILL)

        if self._has_rank(rank):
            store.save = save

    def usage(self):
        gc.collect()
        return {
            "files": len(list(Path("/proc/self/fd").iterdir())),
            "maps": Path("/proc/self/maps").read_text().count(".safetensors"),
            "memory": memory_bytes(os.getpid(), "RssAnon"),
        }


class Extended(Tools, WorkerExtension):
    """As a framework's own extension inherits the mixin."""
