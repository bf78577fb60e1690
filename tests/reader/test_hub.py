"""A Hub id is downloaded, and read like a folder."""

import json
import shutil

import huggingface_hub
import pytest
from fastreload import Checkpoint, CheckpointError
from huggingface_hub.utils import filter_repo_objects
from reader.samples import FIRST, INDEX, SECOND, exactly, read, reference, save, save_index, weights

REPO = "org/model"


class Hub:
    """Stands in for `snapshot_download`. Each commit is a folder under `remote`."""

    def __init__(self, root):
        self.remote, self.cache = root / "remote", root / "cache"
        #: Where `main` points at each request. It then stays at the last.
        self.heads = ["first"]

    def download(self, repo, revision, cache_dir, allow_patterns):
        head = self.heads.pop(0) if len(self.heads) > 1 else self.heads[0]
        commit, snapshot = self.remote / (revision or head), self.cache / (revision or head)
        names = [path.name for path in commit.iterdir()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            snapshot.mkdir(parents=True, exist_ok=True)
            shutil.copy(commit / name, snapshot)
        return str(snapshot)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    return hub


def test_a_real_model_from_the_hub_equals_safetensors(inspect):
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    found = read(repo, include=["encoder.layer.1", "pooler."])
    expected = reference(huggingface_hub.hf_hub_download(repo, "model.safetensors"))
    assert found.keys() == {n for n in expected if n.startswith(("encoder.layer.1", "pooler."))}
    assert [name for name in found if found[name] != expected[name]] == []
    assert json.loads(inspect(repo, "--json")[1])["tensors"] == len(expected)


def test_only_the_files_that_the_index_names_are_downloaded(hub):
    shards = {"part[1].safetensors": weights()[FIRST], "mtp.st": weights()[SECOND]}
    commit = save(hub.remote / "first", shards)
    save(commit, {"consolidated.safetensors": weights(seed=9)[FIRST]}, index=False)
    assert read(REPO) == reference(*(commit / file for file in shards))
    assert {path.name for path in (hub.cache / "first").iterdir()} == {INDEX, *shards}


@pytest.mark.parametrize("has_consolidated", [True, False])
def test_a_model_in_mistrals_format_is_chosen_as_in_a_folder(hub, has_consolidated):
    commit = save(hub.remote / "first", weights())
    (commit / "params.json").write_text("{}")
    if has_consolidated:
        save(commit, {"consolidated.safetensors": weights(seed=9)[FIRST]}, index=False)
    assert read(REPO) == read(commit)
    assert (hub.cache / "first" / FIRST).exists() != has_consolidated


def test_a_branch_that_moves_during_the_download_gives_one_version(hub):
    first = save(hub.remote / "first", weights())
    save(hub.remote / "second", weights(seed=9))
    hub.heads = ["first", "second"]
    assert read(REPO) == reference(first / FIRST, first / SECOND)


def test_a_revision_chooses_the_version(hub):
    save(hub.remote / "first", weights())
    second = save(hub.remote / "second", weights(seed=9), index=False)
    found = exactly(Checkpoint(REPO, revision="second").stream())
    assert found == reference(second / FIRST, second / SECOND)


@pytest.mark.parametrize("files", [["pytorch_model.bin", "config.json"], ["model.gguf"]])
def test_a_model_in_another_format_is_refused_by_its_id(hub, refusal, files):
    (hub.remote / "first").mkdir(parents=True)
    for file in files:
        (hub.remote / "first" / file).touch()
    assert f"'{REPO}' has no safetensors file" in refusal(REPO)


def test_a_shard_that_the_hub_lacks_is_named(hub, refusal):
    (save(hub.remote / "first", weights()) / SECOND).unlink()
    assert f'{SECOND}" is missing' in refusal(REPO)


def test_an_index_from_the_hub_cannot_name_a_file_outside_its_folder(hub):
    save_index(save(hub.remote / "first", weights()), {"a": "../other/model.safetensors"})
    with pytest.raises(CheckpointError, match="not a file inside its folder"):
        Checkpoint(REPO)


@pytest.mark.parametrize("kind", [ConnectionError, RuntimeError])
def test_a_failure_of_the_hub_is_one_plain_line(monkeypatch, refusal, kind):
    def fail(*_, **__):
        raise kind("\n403 Forbidden\x1b[2J\nRequest id: 1")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    message = refusal(REPO)
    assert f"'{REPO}' is not a local path" in message
    assert "403 Forbidden" in message


@pytest.mark.parametrize("path", ["./typo", "a/b/c", "org/model.safetensors", "~nobody-here/x"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(hub, refusal, path):
    assert "does not exist" in refusal(path)
