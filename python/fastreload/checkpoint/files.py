"""Finds the shards of a checkpoint."""

import glob
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fastreload.checkpoint.index import Shards
from fastreload.checkpoint.index import read as read_index
from fastreload.errors import CheckpointError, some

INDEX = "model.safetensors.index.json"
MISTRAL_INDEX = "consolidated.safetensors.index.json"
#: With this beside `consolidated*.safetensors`, vLLM builds the model in Mistral's own format.
MISTRAL_CONFIG = "params.json"

_MISTRAL_SHARDS = "consolidated*.safetensors"
_NUMBERED = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.safetensors)")
_HUB_ID = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?", re.ASCII)
#: Files that lie beside a model's own shards without being part of them.
_BYSTANDERS = ("adapter_model", "consolidated")
_SETTINGS = ("*.json", "*.jinja", "*.model", "*.txt", "*.py")
_SINGLE_FILE = "model.safetensors"
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".gguf")


@dataclass(frozen=True)
class Location:
    """Where a checkpoint is on this machine. Its files are listed anew each time."""

    path: Path
    #: `INDEX` or `MISTRAL_INDEX` insists on that format. Otherwise the folder's files decide.
    index: str | None = None
    #: If given, the first of these that matches chooses the files, and no index does.
    patterns: tuple[str, ...] = ()
    #: Put before every tensor's name.
    prefix: str = ""

    def shards(self) -> Shards:
        try:
            if self.path.is_dir():
                return self._in_folder()
            return read_index(self.path) if self.path.suffix == ".json" else Shards([self.path])
        except OSError as error:
            where = str(error.filename or self.path)
            raise CheckpointError(
                f"{where!r} cannot be read: {error.strerror}; restore it or check its permissions."
            ) from error

    def _in_folder(self) -> Shards:
        for pattern in self.patterns:
            if matches := _visible(self.path, pattern):
                return Shards(matches)
        if self.patterns:
            wanted = " or ".join(map(repr, self.patterns))
            raise CheckpointError(f"{str(self.path)!r} holds no file like {wanted}; download it.")
        chosen = self.index or (MISTRAL_INDEX if _is_mistral(self.path) else INDEX)
        if os.path.lexists(self.path / chosen):
            return _unless_superseded(self.path / chosen)
        paths = _visible(self.path, _MISTRAL_SHARDS if chosen == MISTRAL_INDEX else "*.safetensors")
        for bystander in _BYSTANDERS:
            paths = [path for path in paths if not path.name.startswith(bystander)] or paths
        indexes = _visible(self.path, "*.safetensors.index.json")
        for index in indexes:
            if not paths or paths[0].name.startswith(index.name.split(".")[0]):
                return read_index(index)
        if not paths:
            others = [p.name for p in sorted(self.path.iterdir()) if p.suffix in _OTHER_FORMATS]
            advice = f", only {some(others)}; convert it" if others else "; check the path"
            raise CheckpointError(f"{str(self.path)!r} holds no safetensors file{advice}.")
        _check_numbering(paths)
        return Shards(paths)


def locate(
    model: str | os.PathLike[str],
    revision: str | None = None,
    download_dir: str | None = None,
    *,
    with_settings: bool = False,
) -> Location:
    """Take a folder, a file or an index as it is, and download a Hub id.

    A download `with_settings` has the configuration and the tokenizer of the same commit too.
    """
    name = os.fspath(model)
    if not name:
        raise CheckpointError("The checkpoint's path is empty; give a folder, file or Hub id.")
    if not is_local(model):
        return Location(_download(name, revision, download_dir, _SETTINGS if with_settings else ()))
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises for an unknown user)
    if not os.path.lexists(path):
        raise CheckpointError(f"{name!r} does not exist; check the path.")
    return Location(path.absolute())


def on_disk(model: str, revision: str | None, download_dir: str | None) -> Location:
    """Do as `locate`, but take a Hub id only as far as it has been downloaded."""
    if os.path.lexists(model):
        return Location(Path(model).resolve())
    from huggingface_hub import try_to_load_from_cache

    # A download may have left out any other file of the repository.
    with suppress(OSError, ValueError):
        commit = getattr(revision, "resolved", revision)
        for name in ("config.json", MISTRAL_CONFIG):
            if isinstance(found := try_to_load_from_cache(model, name, download_dir, commit), str):
                return Location(Path(found).parent.resolve())
    raise CheckpointError(f"{model!r} has not been downloaded.")


def has_config(folder: Path) -> bool:
    """Whether it says which model its tensors are of, and so stands for all of that model."""
    return any((folder / name).exists() for name in ("config.json", MISTRAL_CONFIG))


def is_local(model: str | os.PathLike[str]) -> bool:
    """Whether it or its folder exists here, or it could not be a Hub id anyway."""
    if not (isinstance(model, str) and _HUB_ID.fullmatch(model)):
        return True
    return os.path.lexists(model.partition("/")[0]) or model.endswith((".safetensors", ".json"))


def _download(
    repo: str, revision: str | None, download_dir: str | None, others: tuple[str, ...]
) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str], version: str | None) -> Path:
        return Path(
            snapshot_download(
                repo, revision=version, cache_dir=download_dir, allow_patterns=patterns
            )
        )

    try:
        # The index first, so that a second copy of the weights beside it is not fetched.
        folder = fetch([INDEX, "config.json", MISTRAL_CONFIG, *others], revision)
        # A snapshot's folder is named after its commit, which the branch may leave meanwhile.
        if (folder / MISTRAL_CONFIG).exists():
            folder = fetch([_MISTRAL_SHARDS, MISTRAL_INDEX], folder.name)
        if _is_mistral(folder):
            return folder
        wanted = ["*.safetensors", "*.safetensors.index.json"]
        if (folder / INDEX).exists():
            paths = read_index(folder / INDEX).paths
            wanted = [glob.escape(str(path.relative_to(folder))) for path in paths]
        folder = fetch(wanted, folder.name)
    except CheckpointError:
        raise
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{repo!r} is not a local path, and the Hub did not give it ({cause!r}); "
            "check the name."
        ) from error
    if not (folder / INDEX).exists() and not any(folder.glob("*.safetensors*")):
        raise CheckpointError(
            f"{repo!r} has no safetensors file on the Hub; convert it, or choose another model."
        )
    return folder


def _unless_superseded(index: Path) -> Shards:
    """vLLM follows an index, and Transformers takes a single file, so a newer one is ambiguous."""
    shards, single = read_index(index), index.with_name(_SINGLE_FILE)
    is_rival = index.name == INDEX and single not in shards.paths and single.exists()
    if is_rival and single.stat().st_mtime_ns > index.stat().st_mtime_ns:
        raise CheckpointError(
            f"{str(single)!r} is newer than the index beside it, which names other files; remove "
            "whichever is left from an earlier save."
        )
    return shards


def _is_mistral(folder: Path) -> bool:
    return (folder / MISTRAL_CONFIG).exists() and bool(_visible(folder, _MISTRAL_SHARDS))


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
