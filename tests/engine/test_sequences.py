"""A short form of `worker/test_random.py`, which shows that real engines act as its fakes do."""

import random
from contextlib import suppress

from engine import damage, sources
from engine.setups import on
from fastreload.bench.child import ChildError

PARTS = ("model.layers.0.mlp", "model.layers.1.mlp", "model.norm")
TAGS = (None, None, ["weights"], ["weights"], ["kv_cache"], ["kv_cache", "weights"], ["other"])


class Sequence:
    """`wanted` is what a serving engine must hold, or `None` if nothing may serve."""

    def __init__(self, engine, seed):
        self.engine, self.draw, self.is_cut_off = engine, random.Random(seed), False
        self.folders = [engine.other / "target", engine.clean / "target", engine.shard.parent]
        self.written, self.loaded = [], {}
        for number in range(3):
            engine.rpc("overwrite", "", number)
            self.written.append(engine.tensors())
        for folder in self.folders:
            engine.reload(path=str(folder))
            self.loaded[folder] = engine.tensors()
        self.wanted = engine.original

    def step(self):
        calls = (self.sleep, self.wake) * 3 + (self.reload, self.update, self.write) * 2
        faults = (self.sleep_on_a_full_disk, self.fail_a_load, self.cut_off, self.mend, self.mend)
        action = self.draw.choice(calls + faults)
        print(action.__name__)
        try:
            action()
        except ChildError:
            assert self.is_cut_off or self.wanted is None
        if not self.engine.is_sleeping():
            assert self.engine.tensors() == self.wanted

    def sleep(self):
        self.engine.sleep(self.draw.choice([0, 1, 2, 2, 2]))

    def wake(self):
        if self.draw.random() < 0.2:
            self.engine.call("wake")
        else:
            self.engine.wake_up(self.draw.choice(TAGS))

    def reload(self):
        folder, route = self.draw.choice(self.folders), self.draw.choice(["auto", "stream"])
        can = self.engine.status()["mapped"] and not (self.is_cut_off and folder == self.folders[2])
        assert self.engine.ask("fastreload_reload", path=str(folder), route=route)["ok"] == can
        self.wanted = self.loaded[folder] if can else self.wanted

    def update(self):
        folder, part = self.draw.choice(self.folders[:2]), self.draw.choice(["", *PARTS])
        form = self.draw.choice([sources.mapping, sources.generator])
        try:
            self.engine.update(form, str(folder / self.engine.shard.name), [part])
        except ChildError:
            # It may have been a refusal to resume, after a whole update of the target alone.
            self.wanted = None if self.engine.status()["last"]["ok"] else self.wanted
            raise
        self._take(self.loaded[folder], part)

    def write(self):
        if self.engine.status()["refusal"] is None:
            number, part = self.draw.randrange(3), self.draw.choice(PARTS)
            self.engine.rpc("overwrite", part, number)
            self._take(self.written[number], part)

    def sleep_on_a_full_disk(self):
        with self.engine.full_disk(self.draw.choice([0, -1])), suppress(ChildError):
            self.engine.sleep(2)

    def fail_a_load(self):
        if self.engine.status()["mapped"]:
            self.engine.rpc("break_loading", self.draw.randrange(self.engine.ranks), 6)
            path = str(self.folders[0])
            assert not self.engine.ask("fastreload_reload", path=path, route="stream")["ok"]
            self.wanted = None

    def cut_off(self):
        damage.cut_off(self.engine.shard)
        self.is_cut_off = True

    def mend(self):
        self.engine.install(self.engine.clean)
        self.is_cut_off = False

    def _take(self, tensors, part):
        taken = {name: t for name, t in tensors.items() if not part or f":target:{part}" in name}
        self.wanted = self.wanted | taken if part else taken


@on("fmt-mtp-fp8", "fmt-moe", "fmt-tp2")
def test_an_engine_serves_only_the_weights_that_it_should(engine):
    sequence = Sequence(engine, engine.folder.name)
    for _ in range(60):
        sequence.step()
    sequence.mend()
    if sequence.wanted:
        engine.wake_up()
        assert engine.tensors() == sequence.wanted
