"""Finds the shards of a checkpoint."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from fastreload.errors import CheckpointError, some

INDEX = "model.safetensors.index.json"
#: The same as a header's, and about twice the largest real index.
MAX_INDEX_BYTES = 100_000_000

_NUMBERED = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.safetensors)")
_HUB_ID = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?", re.ASCII)
#: Files that lie beside a model's own shards without being part of them.
_BYSTANDERS = ("adapter_model", "consolidated")
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".gguf")


@dataclass
class Shards:
    paths: list[Path]
    #: The index: which of `paths` each tensor comes from.
    owners: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Location:
    """Where a checkpoint is on this machine. Its files are listed anew each time."""

    path: Path
    index: str = INDEX
    #: If given, the first of these that matches chooses the files, and no index does.
    patterns: tuple[str, ...] = ()
    #: Put before every tensor's name.
    prefix: str = ""

    def shards(self) -> Shards:
        try:
            if self.path.is_dir():
                return self._in_folder()
            return _from_index(self.path) if self.path.suffix == ".json" else Shards([self.path])
        except OSError as error:
            where = str(error.filename or self.path)
            raise CheckpointError(
                f"{where!r} cannot be read: {error.strerror}; restore it or check its permissions."
            ) from error

    def _in_folder(self) -> Shards:
        for pattern in self.patterns:
            if matches := _visible(self.path, pattern):
                return Shards(matches)
        if os.path.lexists(self.path / self.index):
            return _from_index(self.path / self.index)
        family = "consolidated" if self.index.startswith("consolidated") else ""
        paths = _visible(self.path, f"{family}*.safetensors")
        for bystander in _BYSTANDERS:
            paths = [path for path in paths if not path.name.startswith(bystander)] or paths
        indexes = _visible(self.path, "*.safetensors.index.json")
        for index in indexes:
            if not paths or paths[0].name.startswith(index.name.split(".")[0]):
                return _from_index(index)
        if not paths:
            others = [p.name for p in sorted(self.path.iterdir()) if p.suffix in _OTHER_FORMATS]
            advice = f", only {some(others)}; convert it" if others else "; check the path"
            raise CheckpointError(f"{str(self.path)!r} holds no safetensors file{advice}.")
        _check_numbering(paths)
        return Shards(paths)


def locate(
    model: str | os.PathLike[str], revision: str | None = None, download_dir: str | None = None
) -> Location:
    """A folder, a file or an index as it is; a Hub id once it is downloaded."""
    name = os.fspath(model)
    if not name:
        raise CheckpointError("The checkpoint's path is empty; give a folder, file or Hub id.")
    if not is_local(model):
        return Location(_download(name, revision, download_dir))
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises for an unknown user)
    if not os.path.lexists(path):
        raise CheckpointError(f"{name!r} does not exist; check the path.")
    return Location(path.absolute())


def is_local(model: str | os.PathLike[str]) -> bool:
    """Whether it exists here, or could not be a Hub id anyway."""
    is_id = isinstance(model, str) and _HUB_ID.fullmatch(model)
    return not is_id or os.path.lexists(model) or str(model).endswith((".safetensors", ".json"))


def _download(repo: str, revision: str | None, download_dir: str | None) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str], version: str | None) -> Path:
        return Path(
            snapshot_download(
                repo, revision=version, cache_dir=download_dir, allow_patterns=patterns
            )
        )

    try:
        # The index first, so that a second copy of the weights beside it is not fetched.
        folder = fetch([INDEX, "config.json"], revision)
        wanted = ["*.safetensors", "*.safetensors.index.json"]
        if (folder / INDEX).exists():
            wanted = [str(path.relative_to(folder)) for path in _from_index(folder / INDEX).paths]
        # A snapshot's folder is named after its commit, which the branch may leave meanwhile.
        return fetch(wanted, folder.name)
    except CheckpointError:
        raise
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{repo!r} is not a local path, and the Hub did not give it ({cause}); check the name."
        ) from error


def _visible(folder: Path, pattern: str) -> list[Path]:
    """Leaves out hidden files, such as the `._*` that macOS adds."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _check_numbering(paths: list[Path]) -> None:
    """With no index, the names are all that tells of a missing shard."""
    names = {path.name for path in paths}
    matches = filter(None, map(_NUMBERED.fullmatch, names))
    for stem, width, tail, count in sorted({(m[1], len(m[2]), m[3], int(m[4])) for m in matches}):
        # Some publishers count from zero, with or without a shard numbered `count`.
        numbers = range(count) if f"{stem}{0:0{width}}{tail}" in names else range(1, count + 1)
        for number in numbers:
            if (name := f"{stem}{number:0{width}}{tail}") not in names:
                raise CheckpointError(
                    f"{str(paths[0].with_name(name))!r} is missing; download it, or remove "
                    "the rest of its set if that is left from an earlier save."
                )


def _from_index(index: Path) -> Shards:
    def damaged(problem: str) -> CheckpointError:
        return CheckpointError(f"{str(index)!r} {problem}; download or save it again.")

    if index.stat().st_size > MAX_INDEX_BYTES:
        raise damaged(f"is over the limit of {MAX_INDEX_BYTES:,} bytes for an index")
    if not index.is_file():
        raise damaged("is not a regular file")
    try:
        content = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(f"is not valid JSON ({error})") from error
    weight_map = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise damaged('has no "weight_map" of tensors')
    if not all(isinstance(file, str) for file in weight_map.values()):
        raise damaged('has a "weight_map" value that is not a file name')
    try:
        "".join([*weight_map, *weight_map.values()]).encode()
    except UnicodeEncodeError as error:
        raise damaged("has a name that is not valid Unicode") from error

    # Judged as text, not resolved: the Hub cache's links do lead outside the folder.
    paths = {file: PurePosixPath(file) for file in set(weight_map.values())}
    for file, path in paths.items():
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in file:
            raise damaged(f"names {file!r}, which is not a file inside its folder")
    numbers = {path: number for number, path in enumerate(sorted(set(paths.values())))}
    shard_of = {file: numbers[path] for file, path in paths.items()}
    owners = {name: shard_of[file] for name, file in weight_map.items()}
    return Shards([index.parent / path for path in numbers], owners)
