"""Each limit lets real checkpoints through, and refuses what is past it in little memory."""

import json
import os

import pytest
from fastreload import Checkpoint, CheckpointError
from fastreload.checkpoint.files import Location
from reader.samples import INDEX, entry, packed, read, save_index

FILE = "model.safetensors"
EMPTY = json.dumps(entry(0, 0), separators=",:").encode()
MB = 1_000_000


@pytest.fixture
def cost(python):
    """Gives the message that a path is refused with, and the memory that refusing took."""

    def run(path):
        code = """
            import json, pathlib, re, sys
            from fastreload import CheckpointError
            from fastreload.checkpoint.catalog import Catalog
            from fastreload.checkpoint.files import locate

            def peak():
                status = open("/proc/self/status").read()
                return int(re.search(r"VmHWM:\\s*(\\d+)", status)[1]) << 10

            before = peak()
            try:
                Catalog([locate(sys.argv[1])])
            except CheckpointError as error:
                print(json.dumps([str(error), peak() - before]))
        """
        return json.loads(python(code, path))

    return run


def sparse(path, start, size):
    path.write_bytes(start)
    os.truncate(path, size)


def linked(folder, content, count):
    """Many shards for the disk space of one."""
    (folder / "content").write_bytes(content)
    for number in range(count):
        (folder / f"{number}.safetensors").hardlink_to(folder / "content")


def empty_tensors(names):
    return packed(b"{%s}" % b",".join(b'"%s":%s' % (name.encode(), EMPTY) for name in names))


def test_a_header_may_have_the_formats_largest_size(tmp_path):
    header = json.dumps({"a": entry(0, 1)}).encode().ljust(100 * MB)
    (tmp_path / FILE).write_bytes(packed(header, b"1"))
    assert Checkpoint(tmp_path).names() == ["a"]


def test_a_larger_header_is_refused_unread(tmp_path, cost):
    sparse(tmp_path / FILE, (100 * MB + 1).to_bytes(8, "little"), 200 * MB)
    message, nbytes = cost(tmp_path)
    assert "limit of 100,000,000 bytes" in message
    assert nbytes < 20 * MB


def test_all_headers_together_have_a_limit(tmp_path, cost):
    linked(tmp_path, packed(b"{}".ljust(MB)), 1000)
    message, nbytes = cost(tmp_path)
    assert "headers over the limit of 500,000,000 bytes" in message
    assert nbytes < 100 * MB


def test_a_larger_index_is_refused_unread(tmp_path, cost):
    sparse(tmp_path / INDEX, b"{", 250 * MB + 1)
    message, nbytes = cost(tmp_path)
    assert "limit of 250,000,000 bytes" in message
    assert nbytes < 20 * MB


def test_half_a_million_tensors_open(tmp_path):
    owners = {}
    for layer in range(10):
        names = [f"model.layers.{layer}.mlp.experts.{n}.weight_scale_inv" for n in range(50_000)]
        (tmp_path / f"{layer}.safetensors").write_bytes(empty_tensors(names))
        owners |= dict.fromkeys(names, f"{layer}.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": owners}))
    assert Checkpoint(tmp_path).names() == sorted(owners)


@pytest.mark.parametrize("kind", ["tensors", "metadata"])
def test_too_many_entries_are_refused_before_all_are_parsed(tmp_path, cost, kind):
    names = list(map(str, range(10_000)))
    metadata = packed({"__metadata__": dict.fromkeys(names, "")})
    linked(tmp_path, empty_tensors(names) if kind == "tensors" else metadata, 800)
    message, nbytes = cost(tmp_path)
    assert "limit of 2,000,000 tensors and metadata keys" in message
    assert nbytes < 500 * MB


def test_an_index_of_too_many_entries_is_refused_unparsed(tmp_path, cost):
    (tmp_path / INDEX).write_bytes(b'{"weight_map": [%s0]}' % (b"[]," * 5 * MB))
    message, nbytes = cost(tmp_path)
    assert "limit of 2,000,000 entries" in message
    assert nbytes < 40 * MB


def test_an_index_may_have_two_million_entries(tmp_path):
    entries = b",".join(b'"%d":"a"' % number for number in range(2_000_000))
    index = b'{"metadata":{"total_size":1,"format":"pt"},"weight_map":{%s}}' % entries
    (tmp_path / INDEX).write_bytes(index)
    assert len(Location(tmp_path).shards().owners) == 2_000_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_index_may_reach_its_limit_and_not_pass_it(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr("fastreload.checkpoint.index._MAX_ENTRIES", 100)
    monkeypatch.setattr("fastreload.checkpoint.index._MAX_VALUES", 110)

    def owners(count):
        weight_map = dict.fromkeys(map(str, range(count)), FILE)
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}), encoding)
        return Location(tmp_path).shards().owners

    assert len(owners(100)) == 100
    for count in (101, 200):
        with pytest.raises(CheckpointError, match="over the limit"):
            owners(count)


def test_a_tensor_may_have_64_dimensions_and_no_more(tmp_path, refusal):
    (tmp_path / FILE).write_bytes(packed({"a": entry(0, 1, shape=[1] * 64)}, b"1"))
    assert read(tmp_path)["a"][1:] == ((1,) * 64, b"1")
    (tmp_path / FILE).write_bytes(packed({"a": entry(0, 1, shape=[1] * 65)}, b"1"))
    assert 'tensor "a": over the limit of 64 dimensions' in refusal(tmp_path)


def test_an_endless_shape_is_not_built(tmp_path, cost):
    (tmp_path / FILE).write_bytes(packed(b'{"a": {"shape": [%s1]}}' % (b"1," * 10 * MB)))
    message, nbytes = cost(tmp_path)
    assert "64 dimensions" in message
    assert nbytes < 40 * MB


def test_a_header_may_nest_128_levels_and_no_more(tmp_path, refusal):
    def nest(levels):
        extra = b"[" * (levels - 2) + b"]" * (levels - 2)
        (tmp_path / FILE).write_bytes(packed(b'{"a": {"extra": %s, %s}' % (extra, EMPTY[1:])))

    nest(128)
    assert Checkpoint(tmp_path).names() == ["a"]
    nest(129)
    assert "limit of 128 levels" in refusal(tmp_path)


def test_an_endlessly_nested_index_is_refused(tmp_path, refusal):
    (tmp_path / INDEX).write_bytes(b"[" * MB)
    assert "nested deeper" in refusal(tmp_path)


def test_too_many_shards_are_refused_unopened(tmp_path, refusal):
    linked(tmp_path, b"", 10_001)
    assert f"{tmp_path}' is over the limit of 10,000 shards" in refusal(tmp_path)
    save_index(tmp_path, {str(n): f"{n}.safetensors" for n in range(10_001)})
    assert f"{INDEX}' is over the limit of 10,000 shards" in refusal(tmp_path)


def test_an_endless_file_name_is_refused(tmp_path, refusal):
    save_index(tmp_path, {"a": "a/" * 2049})
    assert "limit of 4,096 characters" in refusal(tmp_path)


def test_shards_may_outnumber_the_soft_limit_on_open_files_but_not_the_hard(tmp_path, python):
    for number in range(300):
        (tmp_path / f"{number}.safetensors").write_bytes(packed({f"{number}": entry(0, 1)}, b"1"))
    code = """
        import resource, sys, fastreload
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 1000))
        print(len(list(fastreload.Checkpoint(sys.argv[1]).stream())))
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        try:
            fastreload.Checkpoint(sys.argv[1])
        except fastreload.CheckpointError as error:
            print(error)
    """
    count, message = python(code, tmp_path).splitlines()
    assert count == "300"
    assert "raise `ulimit -n`" in message
