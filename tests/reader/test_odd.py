"""Ordinary checkpoints that look odd give the same tensors as a clean copy."""

import json
import os
import shutil

import pytest
import torch
from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location
from reader.samples import (
    DTYPES,
    FIRST,
    INDEX,
    SECOND,
    entry,
    evict,
    exactly,
    noise,
    packed,
    read,
    reference,
    save,
    save_index,
    unpacked,
    weight_map,
    weights,
)

STALE = weights(seed=100)
STALE_WHOLE = STALE[FIRST] | STALE[SECOND]


def hub_cache_links(folder):
    (folder.parent / "blobs").mkdir()
    for number, path in enumerate(sorted(folder.iterdir())):
        path.rename(folder.parent / "blobs" / str(number))
        path.symlink_to(f"../blobs/{number}")


def consolidated_copy(folder):
    save(folder, {"consolidated.safetensors": STALE_WHOLE}, index=False)
    owners = dict.fromkeys(STALE_WHOLE, "consolidated.safetensors")
    save_index(folder, owners, "consolidated.safetensors.index.json")


def adapter(folder):
    save(folder, {"adapter_model.safetensors": {"lora_A.weight": noise([4])}}, index=False)


def macos_files(folder):
    for name in (FIRST, SECOND, INDEX):
        (folder / f"._{name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")


def pickled_copy(folder):
    (folder / "pytorch_model.bin").write_bytes(b"PK\3\4")


def shards_of_an_earlier_save(folder):
    earlier = {"model-00001-of-00003.safetensors": STALE[FIRST], "model.safetensors": STALE_WHOLE}
    save(folder, earlier, index=False)
    for name in earlier:
        os.utime(folder / name, (0, 0))


def stale_tensors_inside_indexed_shards(folder):
    save(folder, {file: STALE_WHOLE | own for file, own in weights().items()}, index=False)


def renamed(folder, names):
    for old, new in names.items():
        (folder / new).parent.mkdir(exist_ok=True)
        (folder / old).rename(folder / new)
    save_index(folder, {name: names.get(file, file) for name, file in weight_map(folder).items()})


def mtp_file_that_only_the_index_names(folder):
    renamed(folder, {SECOND: "mtp/weights.st"})


def shards_in_a_subfolder(folder):
    renamed(folder, {FIRST: f"tensors/{FIRST}", SECOND: f"tensors/{SECOND}"})


def spaces_and_non_ascii_in_file_names(folder):
    renamed(folder, {FIRST: "première partie [1].safetensors", SECOND: "模型 *.safetensors"})


def shards_counted_from_zero(folder):
    renamed(folder, {SECOND: "model-00000-of-00002.safetensors"})


def one_shard_spelled_two_ways(folder):
    save_index(folder, weight_map(folder) | {"mtp.fc.weight": f"./{SECOND}"})


def tensor_that_the_index_omits(folder):
    owners = weight_map(folder)
    del owners["mtp.fc.weight"]
    save_index(folder, owners)


def index_under_another_name(folder):
    shards_in_a_subfolder(folder)
    (folder / INDEX).rename(folder / "diffusion_pytorch_model.safetensors.index.json")


def wrong_total_size(folder):
    save_index(folder, weight_map(folder), total_size=7)


def nothing(folder):
    pass


@pytest.fixture
def same_as_clean(clean, inspect):
    def check(path):
        assert read(path) == clean
        status, out, err = inspect(path, "--json")
        found = json.loads(out)
        nbytes = sum(len(data) for *_, data in clean.values())
        assert (status, err, found["tensors"], found["bytes"]) == (0, "", len(clean), nbytes)
        status, out, err = inspect(path)
        assert (status, err) == (0, "")
        assert f": {len(clean)} tensors" in out.splitlines()[0]

    return check


EITHER_WAY = [
    nothing,
    hub_cache_links,
    consolidated_copy,
    adapter,
    macos_files,
    pickled_copy,
    spaces_and_non_ascii_in_file_names,
    shards_counted_from_zero,
]
INDEXED = [
    shards_of_an_earlier_save,
    stale_tensors_inside_indexed_shards,
    mtp_file_that_only_the_index_names,
    shards_in_a_subfolder,
    one_shard_spelled_two_ways,
    tensor_that_the_index_omits,
    index_under_another_name,
    wrong_total_size,
]


@pytest.mark.parametrize("oddity", EITHER_WAY + INDEXED)
def test_the_index_decides(folder, same_as_clean, oddity):
    oddity(folder)
    same_as_clean(folder)


@pytest.mark.parametrize("oddity", EITHER_WAY)
def test_with_no_index_the_models_own_shards_are_chosen(folder, same_as_clean, oddity):
    oddity(folder)
    (folder / INDEX).unlink()
    same_as_clean(folder)


def test_an_index_in_the_hub_cache_names_files_beside_its_link(folder, same_as_clean):
    hub_cache_links(folder)
    same_as_clean(folder / INDEX)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_an_index_is_read_in_any_unicode_encoding(folder, same_as_clean, encoding, newline):
    spaces_and_non_ascii_in_file_names(folder)
    (folder / INDEX).write_text((folder / INDEX).read_text("utf-8"), encoding, newline=newline)
    same_as_clean(folder)


@pytest.mark.parametrize("name", ["my modèle 模型", "run[1]*", os.fsdecode(b"caf\xe9"), "a.json"])
def test_a_folder_may_have_any_name(folder, same_as_clean, name):
    (folder / INDEX).unlink()
    same_as_clean(shutil.move(folder, folder.with_name(name)))


def test_a_read_only_folder_is_read_and_left_untouched(folder, same_as_clean):
    def stamps():
        # Root may write anyway, so the stamps are what shows that nothing did.
        return {path: path.stat().st_ctime_ns for path in (folder, *folder.iterdir())}

    for path in stamps():
        path.chmod(0o555)
    before = stamps()
    same_as_clean(folder)
    assert stamps() == before


@pytest.mark.parametrize("name", ["consolidated.safetensors", "adapter_model.safetensors"])
def test_a_bystander_on_its_own_is_the_checkpoint(tmp_path, name):
    save(tmp_path, {name: STALE_WHOLE}, index=False)
    assert read(tmp_path) == reference(tmp_path / name)


def test_the_mistral_format_chooses_the_consolidated_file(folder):
    consolidated_copy(folder)
    location = Location(folder, "consolidated.safetensors.index.json")
    assert location.shards().paths == [folder / "consolidated.safetensors"]
    (folder / location.index).unlink()
    assert location.shards().paths == [folder / "consolidated.safetensors"]


def test_mistrals_own_configuration_chooses_the_consolidated_file_if_there_is_one(folder, clean):
    (folder / "params.json").write_text("{}")
    assert read(folder) == clean
    consolidated_copy(folder)
    assert read(folder) == reference(folder / "consolidated.safetensors")
    assert Location(folder, INDEX).shards().paths == [folder / FIRST, folder / SECOND]


def test_a_second_source_has_its_own_files_and_prefix(folder, clean):
    save(folder, {"head.safetensors": {"weight": noise([4])}}, index=False)
    head = Location(folder, patterns=("none.safetensors", "head.*"), prefix="head.")
    catalog = Catalog([head, Location(folder, prefix="body.")])
    assert {e.name: catalog.path(e) for e in catalog.entries} == {
        "head.weight": str(folder / "head.safetensors"),
        **{f"body.{name}": str(folder / file) for name, file in weight_map(folder).items()},
    }


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize("padding", [0, 1, 2, 4, 7])
def test_every_dtype_and_shape_is_read_at_any_alignment(tmp_path, padding, is_cached):
    tensors = {
        f"{dtype} {shape} é": noise(shape, dtype, seed)
        for seed, dtype in enumerate(DTYPES)
        for shape in ([], [0], [2, 0, 3], [3, 5])
        if shape or dtype != torch.float4_e2m1fn_x2
    }
    path = save(tmp_path, {"model.safetensors": tensors}) / "model.safetensors"
    header, data = unpacked(path)
    path.write_bytes(packed(header + b" " * padding, data))
    if not is_cached:
        evict(path)
    assert read(tmp_path) == exactly(tensors.items())


@pytest.mark.parametrize(
    "header",
    [
        {"b": entry(2, 4), "a": entry(0, 2)},
        {"__metadata__": None, "a": entry(0, 4)},
        {"__metadata__": {"brackets": '"\\' + "[{" * 200}, "a": entry(0, 4)},
        {"a": entry(0, 4) | {"extra": {"from": ["another", "writer"]}}},
        {"": entry(0, 4), "before": entry(0, 0), "after": entry(4, 4)},
        b"\n " + json.dumps({"a": entry(0, 4)}, indent=1).encode() + b"\r\n\t",
    ],
)
def test_a_header_from_another_writer_means_what_safetensors_says(tmp_path, header):
    path = tmp_path / "model.safetensors"
    path.write_bytes(packed(header, b"1234"))
    assert read(path) == reference(path)


def test_a_shard_with_no_tensors_is_harmless(folder, same_as_clean):
    (folder / INDEX).unlink()
    (folder / "empty.safetensors").write_bytes(packed({}))
    same_as_clean(folder)
