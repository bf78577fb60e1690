"""The image format, which later releases must go on reading."""

import pytest
import torch
from fastreload import CheckpointError
from fastreload.restore.image import Contents
from fastreload.restore.snapshot import replay
from fastreload.restore.storages import Storages
from restore.reference import CHUNK, held
from restore.samples import destroy, opened, raw
from restore.sleeping import snapshot
from safetensors import safe_open

WEIGHT, BIAS = bytes(range(256)) * (CHUNK // 256) + b"tail", b"bias"

# Do not bring these up to date: a new layout needs a new version, and a test beside this one.
V1_NAME = "cache-4dc3909c6c47833b5680238e3549b03c.safetensors"
V1_HEADER = (
    b'{"__metadata__": {"role": "target", "fastreload_image": "1"}, '
    b'"weight@0": {"dtype": "U8", "shape": [262144], "data_offsets": [0, 262144]}, '
    b'"bias@0": {"dtype": "U8", "shape": [4], "data_offsets": [262144, 262148]}, '
    b'"weight@262144": {"dtype": "U8", "shape": [4], "data_offsets": [262148, 262152]}}'
)
V1 = (4088).to_bytes(8, "little") + V1_HEADER.ljust(4088) + WEIGHT[:CHUNK] + BIAS + b"tail"


@pytest.fixture
def tensors():
    both = {"bias": BIAS, "weight": WEIGHT}
    return {n: torch.frombuffer(bytearray(b), dtype=torch.bfloat16) for n, b in both.items()}


def test_an_image_is_written_in_the_layout_of_version_1(tmp_path, host, tensors):
    path = snapshot(tensors, host, tmp_path, labels={"role": "target"}).image.path
    assert (path.name, path.read_bytes()) == (V1_NAME, V1)


def test_an_image_of_version_1_is_adopted_and_replayed(tmp_path, host, tensors):
    (tmp_path / V1_NAME).write_bytes(V1)
    inode, before = (tmp_path / V1_NAME).stat().st_ino, held(tensors)
    taken = snapshot(tensors, host, tmp_path)
    destroy(tensors)
    assert taken.image.path.stat().st_ino == inode
    assert replay([taken], host)[0] == [None]
    assert held(tensors) == before


def test_an_image_opens_with_the_safetensors_package(tmp_path, host, tensors):
    taken = snapshot(tensors, host, tmp_path, labels={"model": "modèle"})
    with safe_open(taken.image.path, "pt") as image:
        assert image.metadata() == {"model": "modèle", "fastreload_image": "1"}
        names = ["weight@0", f"weight@{CHUNK}", "bias@0"]
        assert b"".join(raw(image.get_tensor(name)) for name in names) == WEIGHT + BIAS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'image": "1"', b'image": "2"', "of version '2'"),
        (b"fastreload_image", b"someone_elses_16", "not the image that was saved"),
        (b"bias@0", b"bias@8", "not the image that was saved"),
    ],
    ids=["unknown version", "no version", "other contents"],
)
def test_any_other_file_is_refused_and_then_replaced(tmp_path, host, tensors, old, new, message):
    (path := tmp_path / V1_NAME).write_bytes(V1.replace(old, new))
    storages = Storages(tensors.items())
    contents = Contents(storages, torch.ones(3, dtype=torch.bool), host.digests(storages.data))
    with pytest.raises(CheckpointError, match=message):
        contents.plan(opened(path))
    snapshot(tensors, host, tmp_path, labels={"role": "target"})
    assert path.read_bytes() == V1
