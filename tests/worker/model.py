"""A tiny model with every kind of layer that makes a reload hard, and its checkpoints.

Each tensor's values tell which version of it they are, so a test can say what a rank holds.
"""

from contextlib import contextmanager
from functools import cache

import torch
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location
from fastreload.restore.storages import address
from fastreload.restore.trace import Traceable, storage_key
from fastreload.worker.engine import Role
from fastreload.worker.origin import Origin
from safetensors.torch import save

SHAPE, EXPERTS = (8, 4), 3
#: The tensors of each parameter. `down` is sharded by columns, `experts` is padded, `packed` is
#: transposed when it is processed, and `woven` is flipped, which keeps its shape.
TARGET = {
    "embed": ["embed.weight"],
    "norm": ["norm.weight"],
    "qk": ["layers.0.q.weight", "layers.0.k.weight"],
    "down": ["layers.0.down.weight"],
    "experts": [f"layers.0.experts.{number}.weight" for number in range(EXPERTS)],
    "packed": ["layers.1.gate.weight", "layers.1.up.weight"],
    "woven": ["layers.1.a.weight", "layers.1.b.weight"],
}
DRAFT = {"fc": ["mtp.fc.weight"]}
NAMES = [name for names in (TARGET | DRAFT).values() for name in names]
TARGET_NAMES = NAMES[:-1]
PROCESS = {"packed": lambda tensor: tensor.t(), "woven": lambda tensor: tensor.flip(0)}


def tensor(name, version):
    shape = (4,) if name == "norm.weight" else SHAPE
    values = torch.arange(torch.Size(shape).numel()) + 100 * NAMES.index(name) + 10_000 * version
    return values.float().view(shape)


def tensors(version, names=NAMES):
    return {name: tensor(name, version) for name in names}


def write(folder, given):
    """Saves a checkpoint, in place if there is one."""
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(save(given))
    return str(folder)


def empty(parameter, ranks, device="cpu"):
    rows, columns = SHAPE
    shapes = {"norm": (4,), "down": (rows, columns // ranks), "experts": (EXPERTS, rows + 1, 4)}
    fused = (len((TARGET | DRAFT)[parameter]) * rows // ranks, columns)
    return torch.zeros(shapes.get(parameter, fused), device=device)


def place(parameter, into, name, given, rank, ranks):
    """What a weight loader does."""
    number, rows = (TARGET | DRAFT)[parameter].index(name), SHAPE[0] // ranks
    if parameter == "experts":
        into[number, :-1].copy_(given)
    elif parameter in ("norm", "down"):
        into.copy_(given.chunk(ranks, 1)[rank] if parameter == "down" else given)
    else:
        into[number * rows :][:rows].copy_(given[rank * rows :][:rows])


@cache
def expected(parameter, versions, rank, ranks):
    """The parameter after a fresh start on these versions of its tensors."""
    into = empty(parameter, ranks)
    for name, version in zip((TARGET | DRAFT)[parameter], versions, strict=True):
        place(parameter, into, name, tensor(name, version), rank, ranks)
    return PROCESS.get(parameter, torch.clone)(into).contiguous()


class Module:
    """The target, or a drafter that shares its embedding. It is its own `Layers` too."""

    def __init__(self, rank, folder, target=None):
        self.rank, self.role = rank, Role.DRAFT if target else Role.TARGET
        self.plan, self.shard = DRAFT if target else TARGET, (rank.rank, rank.layout["tensor"])
        self.live = {
            parameter: expected(parameter, (0,) * len(names), *self.shard).clone()
            for parameter, names in self.plan.items()
        }
        self.shared = {"embed": target.live["embed"]} if target else {}
        #: A buffer that processing derives.
        self.doubled = None if target else 2 * self.live["norm"]
        location = Location(folder)
        self.origin = Origin((str(folder), None), None, Catalog([location]))
        self.origin.is_certain = True
        self.optional, self.hides_weights, self.kept = set(), False, set()

    def load_weights(self, pairs, into, on_write=lambda: None):
        for name, given in pairs:
            if not name.startswith(("lm_head", *NAMES)):
                raise KeyError(name)
            for parameter in (p for p, names in self.plan.items() if name in names):
                on_write()
                place(parameter, into[parameter], name, given, *self.shard)

    def as_created(self, device):
        return {parameter: empty(parameter, self.shard[1], device) for parameter in self.plan}

    def derive(self):
        if self.doubled is not None:
            self.doubled.copy_(2 * self.live["norm"])

    def holds(self, versions):
        return all(
            torch.equal(live, expected(p, tuple(versions[n] for n in self.plan[p]), *self.shard))
            for p, live in self.live.items()
            if p in self.plan
        ) and (self.doubled is None or torch.equal(self.doubled, 2 * self.live["norm"]))

    def overwrite(self, parameters, version):
        """Writes as a trainer does that goes round every loader."""
        for parameter in self.plan.keys() & parameters:
            new = expected(parameter, (version,) * len(self.plan[parameter]), *self.shard)
            written = (slice(None), slice(-1)) if parameter == "experts" else ...
            self.live[parameter][written] = new[written]
        if "norm" in parameters:
            self.derive()

    def parameters(self):
        return self.live | self.shared

    def other_tensors(self):
        return [] if self.doubled is None else [self.doubled]

    def buffers(self):
        return {} if self.doubled is None else {"doubled": self.doubled}

    def check_fit(self, place, is_served=False):
        self.rank.hit("check_fit")

    def spared(self):
        return self.kept

    def layers(self, borrowed):
        assert all(address(shared) in borrowed for shared in self.shared.values())
        self.in_place = {name: live for name, live in self.live.items() if name != "packed"}
        self.grouped, self.loadable = [[name] for name in self.live], set(self.live)
        return self

    @contextmanager
    def tracing(self):
        self.rank.touch("trace")
        into, live = self.as_created("meta"), set(map(storage_key, self.live.values()))
        yield Traceable(lambda pairs: self.load_weights(pairs, into), into, live)

    def loading(self, in_place):
        return Loading(self, {"packed"} if in_place else set(self.live))


class Loading:
    """A staged layer starts as garbage, and an abandoned one that was fed ends as garbage."""

    def __init__(self, module, staged):
        self._module, self._staged, self._into, self._was_fed = module, staged, {}, False

    def open(self, names):
        module = self._module
        module.rank.touch("open")
        for name in set(module.live if names is None else names) - self._into.keys():
            self._into[name] = module.live[name]
            if name in self._staged:
                assert module.rank.has_room, "A layer was staged with no room for it."
                self._into[name] = module.as_created("cpu")[name].fill_(-7 * (name != "experts"))

    def pin(self):
        pass

    def feed(self, pairs):
        self._was_fed = True
        self._module.load_weights(pairs, self._into, lambda: self._module.rank.touch("write"))

    def finish(self):
        while self._into:
            self._module.rank.touch("process")
            name, loaded = self._into.popitem()
            self._module.live[name].copy_(PROCESS.get(name, torch.clone)(loaded))
        self._module.derive()
        self._module.rank.touch("derive")

    def abandon(self):
        for name in self._into.keys() & self._staged if self._was_fed else ():
            self._module.live[name].fill_(-7)
        self._into = {}
        self._module.rank.touch("abandon")
