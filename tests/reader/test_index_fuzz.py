"""Whatever an index holds, it gives files inside its folder or a `CheckpointError`."""

import json
import os
import tempfile
import unicodedata
from pathlib import Path

from fastreload import Checkpoint, CheckpointError
from fastreload.checkpoint.files import Location
from hypothesis import given, settings
from hypothesis import strategies as st
from reader.samples import INDEX, entry, packed

#: CI runs the same few examples each time. Set FUZZ_EXAMPLES for a long, random run.
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))

texts = st.text(st.characters(exclude_categories=()), max_size=4)
parts = st.sampled_from(["shard", "shard", "..", ".", "", "\0", "\\", "x" * 300]) | texts
files = st.lists(parts, min_size=1, max_size=3).map("/".join)
values = st.recursive(
    st.none() | st.integers() | st.floats() | files,
    lambda inner: st.lists(inner) | st.dictionaries(st.just("weight_map") | texts, inner),
    max_leaves=5,
)
weight_maps = st.dictionaries(st.just("a") | texts, files, min_size=1, max_size=2)


@st.composite
def indexes(draw):
    content = draw(values) if draw(st.integers(0, 3)) == 3 else {"weight_map": draw(weight_maps)}
    text = json.dumps(content, ensure_ascii=draw(st.booleans()))
    data = text.encode(draw(st.sampled_from(["utf-8", "utf-16", "utf-32-be"])), "surrogatepass")
    if draw(st.integers(0, 3)) == 3:
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=3)) + data[at + draw(st.integers(0, 3)) :]
    return data


@settings(derandomize=not EXAMPLES, database=None, deadline=None, max_examples=EXAMPLES or 300)
@given(indexes())
def test_any_index_is_followed_inside_its_folder_or_refused(data):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "shard").write_bytes(packed({"a": entry(0, 1)}, b"1"))
        (folder / INDEX).write_bytes(data)
        try:
            for path in Location(folder).shards().paths:
                assert folder in Path(os.path.normpath(path)).parents
            assert Checkpoint(folder).names() == list(json.loads(data)["weight_map"])
        except CheckpointError as error:
            # Not `isprintable`, which rejects letters that are newer than Python's tables.
            assert not {"Cc", "Cf", "Cs", "Zl", "Zp"} & set(map(unicodedata.category, str(error)))
            assert name in str(error)
