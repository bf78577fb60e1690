"""The image format, which later releases must go on reading."""

import base64
import json
import struct
from dataclasses import replace

import pytest
import torch
from fastreload import CheckpointError
from fastreload.restore import image
from fastreload.restore.image import Labels
from fastreload.restore.snapshot import restore
from fastreload.restore.storages import Storages
from restore import reference
from restore.reference import CHUNK, held
from restore.samples import destroy, noise, opened, raw, write
from restore.sleeping import snapshot, whole
from safetensors import safe_open

WEIGHT, BIAS = bytes(range(256)) * (CHUNK // 256) + b"tail", b"bias"

# Do not bring these up to date: a new layout needs a new version, and a test beside this one.
LABELS = Labels("modèle", "target", 1, False, 2, {"tensor": 4}, "run", 3, ["2/0/draft"])
V2_NAME = "cache-d39ada64dfb33acf31ddb9354b61e5fc.safetensors"
DIGESTS = base64.b64encode(struct.pack("<3Q", *reference.digests(BIAS, WEIGHT))).decode()
V2_HEADER = {
    "__metadata__": {
        "fastreload_image": "2",
        "labels": '{"model": "mod\\u00e8le", "role": "target", "rank": 1, "updates": false, '
        '"engine": 2, "layout": {"tensor": 4}, "run": "run", "sequence": 3, '
        '"members": ["2/0/draft"]}',
        "checkpoint": "[]",
        "manifest": '{"storages": [[["bias"], 4], [["weight"], 262148]], '
        f'"digests": "{DIGESTS}"}}',
    },
    "weight@0": {"dtype": "U8", "shape": [262144], "data_offsets": [0, 262144]},
    "bias@0": {"dtype": "U8", "shape": [4], "data_offsets": [262144, 262148]},
    "weight@262144": {"dtype": "U8", "shape": [4], "data_offsets": [262148, 262152]},
}
#: Some images of version 2 repeat these labels as keys of their own, which nothing reads.
REPEATED = {"model": "modèle", "role": "target", "rank": "1", "updates": "false"}


def packed(header):
    start = (4088).to_bytes(8, "little") + json.dumps(header).encode().ljust(4088)
    return start + WEIGHT[:CHUNK] + BIAS + b"tail"


V2 = packed(V2_HEADER)
V2_REPEATING = packed(V2_HEADER | {"__metadata__": V2_HEADER["__metadata__"] | REPEATED})


@pytest.fixture
def tensors():
    both = {"bias": BIAS, "weight": WEIGHT}
    return {n: torch.frombuffer(bytearray(b), dtype=torch.bfloat16) for n, b in both.items()}


def test_an_image_is_written_in_the_layout_of_version_2(tmp_path, host, tensors):
    path = snapshot(tensors, host, tmp_path, labels=LABELS).image.path
    assert path.read_bytes() == V2
    assert path.name == V2_NAME


@pytest.mark.parametrize("stored", [V2, V2_REPEATING], ids=["plain", "repeating"])
def test_an_image_of_version_2_is_adopted_and_replayed(tmp_path, host, tensors, stored):
    (tmp_path / V2_NAME).write_bytes(stored)
    inode, before = (tmp_path / V2_NAME).stat().st_ino, held(tensors)
    taken = snapshot(tensors, host, tmp_path)
    destroy(tensors)
    assert taken.image.path.stat().st_ino == inode
    assert restore([taken], host).problems == [None]
    assert held(tensors) == before


def test_an_image_opens_with_the_safetensors_package(tmp_path, host, tensors):
    with safe_open(snapshot(tensors, host, tmp_path, labels=LABELS).image.path, "pt") as file:
        assert file.metadata() == V2_HEADER["__metadata__"]
        names = ["weight@0", f"weight@{CHUNK}", "bias@0"]
        assert b"".join(raw(file.get_tensor(name)) for name in names) == WEIGHT + BIAS


def test_a_model_whose_path_is_not_text_can_be_saved(tmp_path, host, tensors):
    labels = replace(LABELS, model="/models/caf\udce9")
    taken = snapshot(tensors, host, tmp_path, labels=labels)
    assert image.read(taken.image.catalog).labels == labels


def test_an_image_and_its_checkpoint_are_enough_to_rebuild_and_verify_a_model(tmp_path, host):
    def loaded():
        return {"frozen": noise(100, 1), "trained": noise(3 * CHUNK + 5, 2)}

    trained, path = loaded(), write(tmp_path / "model.safetensors", loaded())
    trained["trained"][[CHUNK, -1]] += 1
    saved = snapshot(trained, host, tmp_path, opened(path), whole(trained), LABELS).image.path

    stored, fresh = image.read(opened(saved)), Storages(loaded().items())
    assert (stored.labels, stored.checkpoint) == (LABELS, [str(path)])
    assert stored.manifest.storages == list(zip(fresh.names, fresh.sizes, strict=True))
    assert host.digests(fresh.data).tolist() != stored.manifest.digests
    contents = torch.frombuffer(bytearray(saved.read_bytes()), dtype=torch.uint8)
    for (name, start), run in stored.runs.items():
        data = fresh.data[fresh.names.index([name])]
        data[start : start + run.nbytes] = contents[run.offset : run.offset + run.nbytes]
    assert host.digests(fresh.data).tolist() == stored.manifest.digests


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('image": "2"', 'image": "3"', "of version '3'"),
        ("fastreload_image", "someone_elses_16", "is not an image"),
        ("bias@0", "bias@8", "not the image that was saved"),
        (DIGESTS[:8], DIGESTS[8:16], "not the image that was saved"),
        ("bias@0", "bias_0", "damaged header"),
        ("262148]]", "962148]]", "damaged header"),
        ('rank\\": 1', 'rank\\":[]', r"damaged header \(\['rank'\]"),
        ('"manifest"', '"manifold"', "damaged header"),
        ('"layout', '"layoff', "damaged header"),
    ],
)
def test_any_other_file_is_refused_and_then_replaced(tmp_path, host, tensors, old, new, message):
    (path := tmp_path / V2_NAME).write_bytes(V2.replace(old.encode(), new.encode()))
    storages = Storages(tensors.items())
    everything = torch.ones(3, dtype=torch.bool)
    with pytest.raises(CheckpointError, match=f"{V2_NAME}.*{message}"):
        image.Contents(storages, everything, host.digests(storages.data)).plan(opened(path))
    snapshot(tensors, host, tmp_path, labels=LABELS)
    assert path.read_bytes() == V2
