"""A shared engine, as a test sees it."""

import os
import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from engine.async_host import AsyncHost
from engine.host import Host
from fastreload.bench.child import Child
from models import checkpoints

PRELOAD = "fastreload.cpu.preload"


class Engine:
    def __init__(self, setup, folder, models):
        """It runs on a copy of its checkpoint, which tests may damage."""
        self.setup, self.cache = setup, folder / "cache"
        self.clean, self.other = (checkpoints.write(setup.kind, models, seed) for seed in (0, 1))
        self.folder = Path(shutil.copytree(self.clean, folder / self.clean.name))
        self.shard = self.folder / "target" / "model.safetensors"
        kwargs = checkpoints.llm_kwargs(setup.kind, folder) | setup.kwargs
        extension = "Extended" if setup.flags in ("extension", "both") else "Tools"
        kwargs["worker_extension_cls"] = f"engine.tools.{extension}"
        if setup.flags in ("format", "both"):
            options = {"cache_dir": str(self.cache), **setup.options}
            kwargs |= {"load_format": "fastreload", "model_loader_extra_config": options}
        self.has_drafter = "speculative_config" in kwargs
        self.log = folder / "engine.log"
        self.is_mendable = setup.flags != "stock"
        host = AsyncHost if "data_parallel_size" in kwargs else Host
        variables = {}
        if setup.flags == "switch":
            options = {"cache_dir": self.cache, **setup.options}
            variables = {f"FASTRELOAD_{key.upper()}": str(value) for key, value in options.items()}
            variables["FASTRELOAD"] = "1"
        with mock.patch.dict(os.environ, variables):
            self._child = Child(self.log, host, kwargs, setup.apart, preload=PRELOAD)
        try:
            self.ranks = len(self.rpc("usage"))
            while setup.flags != "stock" and any(
                r["preparing"] for r in self.rpc("fastreload_status")
            ):
                time.sleep(0.01)
            self.images_at_start = self.images()
            self.decoded = setup.decodes and self.decode()
            self.original = self.tensors()
        except BaseException:
            self.close()
            raise

    def __getattr__(self, name):
        return getattr(self._child, name)

    def rpc(self, method, *args, **kwargs):
        return self.collective_rpc(method, args=args, kwargs=kwargs)

    def ask(self, method, **kwargs):
        """The first failure or the first report, once each engine's ranks are seen to agree."""
        reports = self.rpc(method, **kwargs)
        assert len({(report["engine"], report["rank"]) for report in reports}) == self.ranks
        verdicts = {(report["engine"], report["ok"], report["error"]) for report in reports}
        assert len(verdicts) == len({report["engine"] for report in reports})
        return min(reports, key=lambda report: report["ok"])

    def reload(self, **kwargs):
        if is_short_of_room := "extensible" in self.setup.harsh and not self.status()["asleep"]:
            self.sleep(1)
            self.wake_up(["weights"])
        report = self.ask("fastreload_reload", **kwargs)
        if is_short_of_room:
            self.wake_up()
        assert report["ok"], report["error"]
        return report

    def status(self):
        return self.ask("fastreload_status")

    def tensors(self):
        """Each tensor's SHA-256, address and size, by `rank:role:name`."""
        ranks = enumerate(self.rpc("probe_everything"))
        return {f"{rank}:{name}": tuple(t) for rank, found in ranks for name, t in found.items()}

    def changed(self, since=None):
        """The tensors whose bytes or address differ, by `role:name`."""
        now, since = self.tensors(), since or self.original
        return {key.partition(":")[2] for key in now | since if now.get(key) != since.get(key)}

    def named(self, part="", role="target"):
        names = {key.partition(":")[2] for key in self.original}
        return {name for name in names if name.startswith(f"{role}:") and part in name}

    def install(self, source):
        """Saves `source`'s files over the engine's checkpoint, in place."""
        shutil.copytree(source, self.folder, dirs_exist_ok=True, copy_function=shutil.copyfile)

    @contextmanager
    def full_disk(self, rank):
        # Or the limit would stop the log too.
        self.log.write_bytes(b"")
        self.rpc("fill_disk", rank % self.ranks, True)
        try:
            yield
        finally:
            self.rpc("fill_disk", rank % self.ranks, False)

    def images(self):
        return sorted(self.cache.glob("*"))

    def assert_as_started(self):
        assert not self.changed()
        assert not self.setup.decodes or self.decode() == self.decoded

    def mend(self):
        self.install(self.clean)
        self.rpc("discard_as", "ones")
        self.rpc("forget_failures")
        if self.status()["asleep"]:
            self.wake_up(["weights"])
        else:
            self.sleep(0)
        drafter = self.folder / "drafter"
        draft_path = str(drafter) if drafter.exists() else None
        self.reload(path=str(self.shard.parent), draft_path=draft_path, route="stream")
        self.wake_up()
        assert not self.changed()
