"""Seeded sequences of overlapping calls, with a fault or a cancellation possible at each.

The fakes raise `Crash` for a rank that is left waiting, and for a touch of unmapped memory.
`SEEDS=100` runs more of them.
"""

import os
import random
import shutil
from concurrent.futures import Future
from contextlib import suppress

import pytest
from fastreload import Error
from fastreload.client import steps, update
from fastreload.client.sources import Source
from fastreload.options import Restore
from worker import model
from worker.core import Engine
from worker.model import DRAFT, NAMES, TARGET, TARGET_NAMES

TAGS = (None, None, None, ["weights"], ["weights"], ["kv_cache"], ["kv_cache", "weights"], ["no"])
PARAMETERS = TARGET | DRAFT


class Sequence:
    """`allowed` has the versions of all tensors that may serve. A failed write may add some."""

    def __init__(self, engine, seed):
        self.engine, self.draw, self.version = engine, random.Random(seed), 1
        self.allowed, self.calls = [dict.fromkeys(NAMES, 0)], []
        self.other = engine.folder.with_name("other")
        model.write(self.other, model.tensors(1))
        self.on_disk = {engine.folder: 0, self.other: 1}
        self.is_mtp, self.served = engine.ranks[0].is_mtp, 0

    def step(self):
        draw, engine = self.draw, self.engine
        rank, is_alone = draw.choice(engine.ranks), len(engine.ranks) == 1
        if draw.random() < 0.2:
            error = KeyboardInterrupt if is_alone and draw.random() < 0.3 else OSError
            rank.fail(after=int(draw.expovariate(0.2)), error=error)
        if not self.calls or (len(self.calls) < 3 and draw.random() < 0.15):
            starts = [self.sleep, self.wake_up, self.wake_up, self.wake, self.update] * 3
            starts += [self.reload, self.transfer, self.write] * 2
            start = draw.choice([*starts, self.iterate, self.resume, self.ask, self.spoil])
            print(start.__name__)
            self.calls.append([start(), None])
        self.advance(draw.choice(self.calls), draw.random())
        rank.heal()
        self.check()

    def advance(self, call, luck=1.0):
        """Takes one step of a call, unless it waits for requests to drain."""
        script, result = call
        if isinstance(result, Future):
            if not result.done():
                return self.engine.finish_requests() if self.draw.random() < 0.3 else None
            result = result.exception() or result.result()
        try:
            if luck < 0.01:
                print("  its caller is killed")
                script.close()
                raise StopIteration
            result = KeyboardInterrupt() if luck < 0.04 else result
            action = (
                script.throw(result) if isinstance(result, BaseException) else script.send(result)
            )
        except (StopIteration, KeyboardInterrupt, Error, ArithmeticError) as end:
            print("  ends with", repr(end))
            return self.calls.remove(call)
        try:
            call[1] = action()
        except (Error, KeyboardInterrupt) as error:
            call[1] = error

    def check(self):
        for core in self.engine.cores:
            if core.step():
                modules = [m for worker in core.model_executor.workers for m in worker.rank.modules]
                held = [each for each in self.allowed if all(m.holds(each) for m in modules)]
                assert held, "Wrong weights have served."
                self.served += 1
                if len(self.engine.cores) == 1 and not self.calls:
                    self.allowed = held[:1]
                    core.scheduler.running = self.draw.random() < 0.3

    def recover(self):
        """Public calls must lead out of any state."""
        engine = self.engine
        while self.calls:
            self.advance(self.draw.choice(self.calls))
        engine.finish_requests()
        self.mend()
        with suppress(Error):
            engine.sleep(0)
            engine.rpc("finish_weight_update")
        with suppress(Error):
            engine.wake_up(["weights"])
        engine.sleep(0)
        engine.reload(path=str(engine.folder))
        engine.wake_up()
        self.allowed = [dict.fromkeys(NAMES, 0)]
        assert engine.serves()

    def writing(self, changes, action, is_ok=lambda reply: True):
        """Makes a call that writes one of `changes` if it works, and may have if it fails."""
        before, self.allowed = self.allowed, self.with_changes([{}, *changes])

        def note(reply):
            if is_ok(reply) and is_alone:
                self.allowed = [versions | change for versions in before for change in changes]

        reply = action()
        is_alone = not isinstance(reply, Future)
        note(reply)
        return reply

    def with_changes(self, changes):
        found = (versions | change for versions in self.allowed for change in changes)
        return list({tuple(versions.values()): versions for versions in found}.values())

    def new(self, parameters):
        self.version += 1
        return {name: self.version for parameter in parameters for name in PARAMETERS[parameter]}

    def some(self, parameters):
        everything = self.draw.random() < 0.5
        return list(parameters) if everything else self.draw.sample(list(parameters), 2)

    def sleep(self):
        level, mode = self.draw.choice([0, 1, 2, 2, 2]), self.draw.choice(["abort", "wait", "keep"])
        yield lambda: self.engine.sleep(level, mode)
        if level == 0 and self.draw.random() < 0.3:
            yield self.engine.release_kv_cache_memory

    def wake_up(self):
        yield lambda: self.engine.wake_up(self.draw.choice(TAGS))

    def wake(self):
        return steps.wake_steps(self.engine)

    def resume(self):
        yield self.engine.resume_scheduler

    def ask(self):
        method = self.draw.choice(["fastreload_status", "fastreload_verify", "fastreload_prefetch"])
        yield lambda: self.engine.rpc(method)

    def update(self):
        change, engine = self.new(self.some(PARAMETERS if self.is_mtp else TARGET)), self.engine
        if self.draw.random() < 0.2:
            del change[self.draw.choice(list(change))]
        source = model.tensors(self.version, change)
        form = self.draw.choice([dict, dict, self.generator, self.saved])
        sequence = self

        class Watched:
            def __getattr__(self, name):
                return getattr(engine, name)

            def collective_rpc(self, method, kwargs):
                def call():
                    return engine.collective_rpc(method, kwargs=kwargs)

                return (
                    sequence.writing([change], call, _ok) if kwargs["step"] == "finish" else call()
                )

        given = {"target": source, "draft": {}}
        if self.draw.random() < 0.3 and "mtp.fc.weight" in source:
            given["draft"]["mtp.fc.weight"] = source.pop("mtp.fc.weight")
        sources = [Source(role, form(tensors)) for role, tensors in given.items() if tensors]
        return update._steps(Watched(), engine, sources, self.draw.choice(["wait", "keep"]))

    def generator(self, source):
        breaks_at = self.draw.randrange(4 * len(source))
        for number, pair in enumerate(source.items()):
            if number == breaks_at:
                raise ArithmeticError("the trainer broke")
            yield pair

    def saved(self, source):
        return model.write(self.other.with_name(f"step-{self.version}-{min(source)}"), source)

    def reload(self):
        draw, folder = self.draw, self.draw.choice(list(self.on_disk))
        models, route = draw.choice(["all", "all", "target"]), draw.choice(["auto", "stream"])

        def reload():
            # A call that waits for a drain may find other files than those of now.
            versions = [0, 1] if self.engine.cores[0].scheduler.running else [self.on_disk[folder]]
            changes = [dict.fromkeys(TARGET_NAMES, version) for version in versions]
            for change in changes if models == "all" else ():
                change["mtp.fc.weight"] = change["norm.weight"] * self.is_mtp
            arguments = {"models": models, "path": str(folder), "route": route}
            return self.writing(
                changes, lambda: self.engine.rpc("fastreload_reload", **arguments), _ok
            )

        yield reload

    def iterate(self):
        change = self.new(TARGET)
        pairs = list(model.tensors(self.version, change).items())
        # A drafter that is not valid then comes back from its checkpoint.
        changes = [change, *(change | {"mtp.fc.weight": version} for version in (0, 1))]
        yield lambda: self.writing(changes, lambda: self.engine.rpc("reload_weights", pairs))

    def transfer(self):
        if any(call[0].__name__ == "transfer" for call in self.calls[:-1]):
            return
        parameters, rpc = self.some(TARGET), self.engine.rpc
        change, version = self.new(parameters), self.version
        yield lambda: rpc("start_weight_update")
        for part in (parameters[:1], parameters[1:]):
            chunk = {"parameters": part, "version": version}
            written = {name: change[name] for parameter in part for name in TARGET[parameter]}
            yield lambda c=chunk, w=written: self.writing([w], lambda: rpc("update_weights", c))
        yield lambda: rpc("finish_weight_update")

    def write(self):
        """A trainer may write whenever the weights are mapped and nobody else is at work."""
        statuses = self.engine.rpc("fastreload_status")
        is_free = not any(worker._fastreload.state.operation for worker in self.engine.workers)
        if len(self.calls) == 1 and is_free and all(status["mapped"] for status in statuses):
            parameters = self.some(PARAMETERS)
            self.allowed = self.with_changes([self.new(parameters)])
            self.engine.overwrite(parameters, self.version)
        yield lambda: None

    def spoil(self):
        folder, cache = self.draw.choice(list(self.on_disk)), self.draw.choice(self.engine.caches)
        match self.draw.randrange(7):
            case 0:
                (folder / "model.safetensors").write_bytes(b"")
            case 1:
                self.on_disk[folder] = 1 - self.on_disk[folder]
                model.write(folder, model.tensors(self.on_disk[folder]))
            case 2:
                for image in cache.glob("*.safetensors"):
                    image.write_bytes(image.read_bytes()[:-1] + b"\xa5")
            case 3:
                shutil.rmtree(cache, ignore_errors=True)
                cache.touch()
            case _:
                self.mend()
        yield lambda: None

    def mend(self):
        for version, folder in enumerate(self.on_disk):
            self.on_disk[folder] = version
            model.write(folder, model.tensors(version))
        for cache in filter(lambda cache: cache.is_file(), self.engine.caches):
            cache.unlink()


def _ok(reports):
    return not isinstance(reports, Future) and all(report["ok"] for report in reports)


ENGINES = {
    "one rank": {},
    "the extension alone": {"restore": None, "drafter": "apart"},
    "only the drafter restored": {"ranks": 2, "restore": Restore.DRAFT},
    "two ranks": {"ranks": 2, "drafter": "last"},
    "four ranks and the extension": {"ranks": 4, "restore": None},
    "changes left out": {"ranks": 2, "restore": Restore.UNCHANGED, "always_level2": True},
    "two engines in step": {"engines": 2},
}


def run(folder, kind, seed, rounds=8):
    sequence = Sequence(
        Engine(folder, staging_bytes=4096, is_hasty=seed % 2, **ENGINES[kind]), seed
    )
    for _ in range(rounds):
        for _ in range(sequence.draw.randrange(20, 140)):
            sequence.step()
        sequence.recover()
    return sequence


@pytest.mark.parametrize("kind", ENGINES)
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 2))))
def test_only_the_right_weights_serve_and_no_state_is_a_trap(tmp_path, kind, seed):
    assert run(tmp_path, kind, seed).served > 20
