"""`Checkpoint` gives what the `safetensors` package gives."""

import re
import tempfile
from pathlib import Path

import pytest
import torch
from fastreload import Checkpoint, CheckpointError
from hypothesis import given, settings
from hypothesis import strategies as st
from reader.samples import (
    DTYPES,
    FIRST,
    INDEX,
    entry,
    evict,
    exactly,
    noise,
    packed,
    read,
    reference,
    save,
)

# Few letters, so that prefixes often match.
names = st.text("ab.é", max_size=4)
shapes = st.one_of(
    st.lists(st.integers(0, 5), max_size=4),
    st.tuples(st.integers(1, 70), st.sampled_from([63, 512, 1031])).map(list),
)
# The format cannot express a scalar of two 4-bit values.
layouts = st.tuples(shapes, st.sampled_from(DTYPES)).filter(
    lambda layout: layout[0] or layout[1] != torch.float4_e2m1fn_x2
)
prefixes = st.lists(st.text("ab.é", min_size=1, max_size=2), max_size=2)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    tensors=st.dictionaries(names, st.tuples(layouts, st.integers(0, 3)), min_size=1, max_size=12),
    include=st.none() | prefixes,
    exclude=prefixes,
    staging_bytes=st.sampled_from([4096, 10_000, 1 << 16, 1 << 28]),
    has_index=st.booleans(),
    is_cached=st.booleans(),
    holds=st.booleans(),
)
def test_stream_equals_safetensors(
    tensors, include, exclude, staging_bytes, has_index, is_cached, holds
):
    shards = {}
    for seed, (name, (layout, shard)) in enumerate(tensors.items()):
        shards.setdefault(f"part{shard}.safetensors", {})[name] = noise(*layout, seed)
    with tempfile.TemporaryDirectory() as name:
        folder = save(Path(name), shards, has_index)
        paths = [folder / file for file in shards]
        checkpoint = Checkpoint(folder)
        if not is_cached:
            evict(*paths)
        stream = checkpoint.stream(include, exclude, staging_bytes=staging_bytes)
        found = exactly(list(stream) if holds else stream)
        expected = reference(*paths)

    assert checkpoint.names() == sorted(expected)
    assert list(found.items()) == [
        (name, tensor)
        for name, tensor in sorted(expected.items())
        if name.startswith(tuple(include or [""])) and not name.startswith(tuple(exclude))
    ]


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize("staging_bytes", [4096, 1 << 20, 1 << 28])
def test_a_tensor_of_many_requests_arrives_whatever_the_staging(tmp_path, staging_bytes, is_cached):
    tensors = {"a": noise([3]), "b": noise([(9 << 20) + 5], seed=1), "c": noise([7], seed=2)}
    save(tmp_path, {"model.safetensors": tensors}, index=False)
    if not is_cached:
        evict(tmp_path / "model.safetensors")
    assert read(tmp_path, staging_bytes=staging_bytes) == exactly(tensors.items())


def test_a_held_tensor_keeps_its_bytes_while_staging_is_reused(tmp_path):
    tensors = {f"t{number:03}": noise([10_000], seed=number) for number in range(200)}
    save(tmp_path, {"model.safetensors": tensors})
    held, pages = {}, set()
    for name, tensor in Checkpoint(tmp_path).stream(staging_bytes=1 << 17):
        pages.add(tensor.data_ptr() // 4096)
        if name.endswith("50"):
            held[name] = tensor[100:]
    assert len(pages) < len(tensors) / 2, "staging was not reused"
    assert exactly(held.items()) == exactly((n, tensors[n][100:]) for n in ("t050", "t150"))


def test_holding_many_small_tensors_costs_about_their_size(tmp_path):
    def reserved():
        return int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    # Neighbours by name lie in different files, so that each tensor is a block of its own.
    halves = [{f"t{n:04}": noise([8]) for n in range(half, 2000, 2)} for half in (0, 1)]
    save(tmp_path, {"even.safetensors": halves[0], "odd.safetensors": halves[1]})
    before = reserved()
    held = dict(Checkpoint(tmp_path).stream(staging_bytes=4096))
    assert reserved() - before < len(held) * (128 << 10)


def test_editing_a_tensor_changes_neither_the_file_nor_its_neighbours(folder, clean):
    checkpoint = Checkpoint(folder)
    for name, tensor in checkpoint.stream():
        assert exactly([(name, tensor)])[name] == clean[name]
        tensor.zero_()
    assert exactly(checkpoint.stream()) == clean


def test_two_streams_of_one_checkpoint_run_side_by_side(folder, clean):
    checkpoint = Checkpoint(folder)
    both = zip(checkpoint.stream(), checkpoint.stream(staging_bytes=4096), strict=True)
    assert [exactly(pairs) for pairs in zip(*both, strict=True)] == [clean, clean]


def test_a_folder_an_index_and_a_file_all_open(folder, clean, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    for path in (folder, str(folder), folder / INDEX, "~/model"):
        assert read(path) == clean
    assert read(folder / FIRST) == reference(folder / FIRST)


def test_a_relative_path_is_not_taken_for_a_hub_id(folder, clean, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert read("model") == clean


def test_one_string_is_one_prefix(folder):
    assert list(read(folder, include="mtp.")) == ["mtp.fc.weight"]
    assert list(read(folder, exclude="model.")) == ["mtp.fc.weight"]


@pytest.mark.parametrize("odd", [entry(1, 4, "F6_E2M3", [4]), entry(1, 4, "F4", [2, 3])])
def test_a_tensor_that_torch_cannot_hold_is_refused_before_the_first(tmp_path, odd):
    (tmp_path / "model.safetensors").write_bytes(packed({"a": entry(0, 1), "z": odd}, b"1234"))
    with pytest.raises(CheckpointError, match=r"model\.safetensors.*'z'.*torch cannot hold"):
        next(Checkpoint(tmp_path).stream())
    assert read(tmp_path, exclude=["z"]) == {"a": (torch.uint8, (1,), b"1")}


@pytest.mark.parametrize("options", [{"staging_bytes": 4095}, {"device": "meta"}])
def test_a_wrong_option_is_refused_by_the_call_itself(folder, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Checkpoint(folder).stream(**options)


def test_checkpoint_never_imports_vllm(folder, clean, python):
    code = """
        import sys, fastreload
        print(len(list(fastreload.Checkpoint(sys.argv[1]).stream())), "vllm" in sys.modules)
    """
    assert python(code, folder) == f"{len(clean)} False"
