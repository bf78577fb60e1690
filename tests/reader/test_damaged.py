"""A damaged checkpoint is refused on opening, by file and cause, and `inspect` agrees."""

import json
import os

import pytest
from fastreload import Checkpoint, CheckpointError
from fastreload.checkpoint.files import Location
from reader.samples import (
    FIRST,
    INDEX,
    SECOND,
    entry,
    noise,
    packed,
    save,
    save_index,
    weight_map,
    weights,
)

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64)
A = json.dumps(entry(0, 4)).encode()

ANY_FILE = [
    (LFS_POINTER, "Git LFS pointer"),
    (b"<!DOCTYPE html><title>403 Forbidden</title>", "HTML"),
    (b"\xef\xbb\xbf\r\n<html></html>", "HTML"),
    (b"", "is empty"),
]
SHARD = [
    (b'{"error": "Invalid credentials"}', "JSON text"),
    (bytes(5000), "starts with zeros"),
    (b"GGUF\3\0\0\0" + bytes(64), "GGUF"),
    (b"PK\3\4\0\0\x08\x08" + bytes(64), "PyTorch"),
    (b"Entry not found", "not a safetensors file"),
    (packed({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)), '"b", which overlaps'),
    (packed({"a": entry(0, 4), "b": entry(0, 4)}, bytes(4)), "overlaps"),
    (packed({"a": entry(0, 4), "b": entry(6, 8)}, bytes(8)), '"b", which leaves a hole'),
    (packed({"a": entry(0, 4)}, bytes(6)), "2 stray bytes"),
    (packed({"a": entry(0, 4, "F32", [2])}, bytes(4)), "not the size of F32 in shape [2]"),
    (packed({"a": entry(4, 0, shape=[4])}, bytes(4)), "bytes 4 to 0"),
    (packed({"a": entry(0, 1, "F4", [3])}, bytes(1)), "not the size"),
    (packed({"a": entry(0, 0, shape=[1 << 32, 1 << 32])}), "not the size"),
    (packed({"a": entry(0, 0, shape=[0, 1 << 63])}), "not the size"),
    (packed({"a": entry(0, 4, shape=[-4])}, bytes(4)), 'tensor "a": invalid value'),
    (packed({"a": entry(0, 4, "F33")}, bytes(4)), "F33"),
    (packed({"a": {"dtype": "U8", "shape": [4]}}, bytes(4)), "data_offsets"),
    (packed(b'{"a": %s, "a": %s}' % (A, A), bytes(4)), '"a" twice'),
    (packed(b'{"\xff": %s}' % A, bytes(4)), "invalid header"),
    (packed(b'{"a": %s} more' % A, bytes(4)), "invalid header"),
    (packed({"__metadata__": {"step": 1}}), "invalid header"),
    (packed([]), "invalid header"),
]
INDEX_FILE = [
    (b'{"weight_map": {"a": "model-0', "cut off"),
    (b'{"weight_map": {"caf\xe9": "x"}}', "not valid JSON"),
    (b"[]", 'no "weight_map"'),
    (b'{"weight_map": {}}', 'no "weight_map"'),
    (b'{"weight_map": {"a": 1}}', "'a' a value that is not a file name"),
    (b'{"weight_map": {"a": "x", "a": "y"}}', "'a' twice"),
    (b'{"weight_map": {"\\ud800": "x"}}', "not valid Unicode"),
    (b'{"weight_map": {"a": "\\udcff"}}', "not valid Unicode"),
]
CASES = [(SECOND, *case) for case in ANY_FILE + SHARD]
CASES += [(INDEX, *case) for case in ANY_FILE + INDEX_FILE]


@pytest.mark.parametrize(
    ("file", "content", "cause"), CASES, ids=[f"{file[-4:]} {cause}" for file, _, cause in CASES]
)
def test_wrong_contents_are_named(folder, refusal, file, content, cause):
    (folder / file).write_bytes(content)
    _, named, rest = refusal(folder).partition(str(folder / file))
    assert named
    assert cause in rest


@pytest.mark.parametrize("kept", [1, 7, 8, 50, -3000, -1])
def test_a_download_cut_off_anywhere_is_named(folder, refusal, kept):
    (folder / SECOND).write_bytes((folder / SECOND).read_bytes()[:kept])
    assert f'{SECOND}" is cut off' in refusal(folder)


@pytest.mark.parametrize("file", [SECOND, INDEX])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.symlink_to("gone"), "is a link to a missing file"),
        (os.mkdir, "is not a regular file"),
        (os.mkfifo, "is not a regular file"),
    ],
)
def test_something_other_than_a_file_is_named(folder, refusal, file, make, cause):
    (folder / file).unlink()
    make(folder / file)
    assert cause in refusal(folder).partition(str(folder / file))[2]


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("file", [FIRST, SECOND])
def test_a_missing_shard_is_named(tmp_path, refusal, file, has_index):
    (save(tmp_path, weights(), has_index) / file).unlink()
    assert "is missing" in refusal(tmp_path).partition(str(tmp_path / file))[2]


@pytest.mark.parametrize("name", ["model.other.weight", "model.embed.weight"])
def test_a_tensor_that_is_not_where_the_index_says_is_named(folder, refusal, name):
    save_index(folder, weight_map(folder) | {name: SECOND})
    assert f'{SECOND}" lacks tensor "{name}"' in refusal(folder)


def test_a_single_file_that_is_newer_than_the_index_beside_it_is_ambiguous(folder, refusal):
    single = (
        save(folder, {"model.safetensors": {"a": noise([4])}}, index=False) / "model.safetensors"
    )
    os.utime(single, (0, 4e9))
    assert "is newer than the index" in refusal(folder)
    os.utime(single, (0, 0))
    assert "a" not in Checkpoint(folder).names()


def test_a_mistyped_path_in_a_folder_that_exists_is_no_hub_id(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(CheckpointError, match="does not exist"):
        Checkpoint(f"{folder.name}/step-100")


def test_one_name_in_two_shards_with_no_index_names_both(folder, refusal):
    (folder / INDEX).unlink()
    save(folder, {"old.safetensors": {"mtp.fc.weight": noise([4])}}, index=False)
    message = refusal(folder)
    assert f'{SECOND}" and "{folder}/old.safetensors" both hold tensor "mtp.fc.weight"' in message


def test_the_first_of_several_damaged_shards_is_always_the_one_named(tmp_path, refusal):
    for number in range(40):
        (tmp_path / f"part{number:02}.safetensors").touch()
    assert 'part00.safetensors" is empty' in refusal(tmp_path)


@pytest.mark.parametrize("file", ["pytorch_model.bin", "model-Q4_K_M.gguf"])
def test_another_format_alone_is_named(tmp_path, refusal, file):
    (tmp_path / file).write_bytes(b"GGUF")
    assert f"holds no safetensors file, only '{file}'" in refusal(tmp_path)


def test_a_path_that_leads_to_no_checkpoint_says_so(tmp_path, refusal):
    assert "holds no safetensors file" in refusal(tmp_path)
    assert "does not exist" in refusal(tmp_path / "typo")
    assert "is empty" in refusal("")


def test_a_missing_second_source_is_not_replaced_by_the_models_shards(folder):
    with pytest.raises(CheckpointError, match=r"no file like 'head\.safetensors'"):
        Location(folder, patterns=("head.safetensors",)).shards()


@pytest.mark.parametrize("file", ["../out.st", "sub/../../out.st", "{parent}/out.st", "", "a\0b"])
def test_an_index_cannot_name_a_file_outside_its_folder(folder, refusal, file):
    (folder / "sub").mkdir()
    save(folder.parent, {"out.st": {"a": noise([4])}}, index=False)
    save_index(folder, {"a": file.format(parent=folder.parent)})
    assert "not a file inside its folder" in refusal(folder).partition(INDEX)[2]


@pytest.mark.parametrize("name", ["evil\x1b[2J\n\r\x9b\u202e", "evil" * 100_000], ids=len)
def test_a_name_in_a_refusal_stays_short_plain_text(tmp_path, refusal, name):
    def check():
        # `refusal` has checked that every character is printable.
        message = refusal(tmp_path)
        assert "evil" in message
        assert len(message) < 1500

    for header in (
        {name: entry(0, 9)},
        {name: entry(0, 0, "F33")},
        {"a": entry(0, 0, name)},
        {"a": name},
    ):
        (tmp_path / "a.safetensors").write_bytes(packed(header))
        check()
    for file in ("a.safetensors", "b.safetensors"):
        (tmp_path / file).write_bytes(packed({name: entry(0, 0)}))
    check()
    for owners in (
        {f"{name}2": "a.safetensors"},
        {name: 1},
        {"a": name[:99]},
        {"a": f"/{name[:4000]}"},
    ):
        save_index(tmp_path, owners)
        check()
