"""The checkpoint that a model was loaded from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location, locate


@dataclass
class Origin:
    #: The path and revision that vLLM's configuration gave it.
    name: tuple[str, str | None]
    #: Looks for its files as vLLM would, and raises `CheckpointError` if they cannot be read.
    search: Callable[[], list[Location]]
    download_dir: str | None = None
    #: `None` if the model came from files that fastreload cannot read.
    catalog: Catalog | None = None
    #: Whether the weights are known to have come from these very bytes, and from any at all.
    is_certain: bool = False
    is_real: bool = True

    @property
    def full_name(self) -> str:
        """The name, with a local path made absolute and free of links."""
        path = Path(self.name[0])
        return str(path.resolve()) if path.exists() else self.name[0]

    def on_disk(self, path: str | None = None, revision: str | None = None) -> Catalog:
        """Open the checkpoint as it is now, or the one at `path`, chosen by the same rules."""
        if path is None:
            return self.catalog.reopened() if self.catalog else Catalog(self.search())
        new = locate(path, revision, self.download_dir)
        if not self.catalog:
            return Catalog([new])
        old = self.catalog.locations[0].path
        return Catalog(
            [
                replace(source, path=new.path / source.path.relative_to(old))
                if source.path.is_relative_to(old)
                else source
                for source in self.catalog.locations
            ]
        )

    def as_loaded(self) -> Catalog:
        """Return the files that were loaded, even if moved or deleted, unless rewritten since."""
        is_held = self.catalog and self.catalog.core.may_be_intact()
        return self.catalog if self.catalog and is_held else self.on_disk()

    def move_to(self, catalog: Catalog) -> None:
        self.catalog, self.is_certain, self.is_real = catalog, True, True
