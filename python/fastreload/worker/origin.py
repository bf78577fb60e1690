"""The checkpoint that a model was loaded from, and how another is opened in its place."""

from dataclasses import dataclass, replace
from pathlib import Path

from fastreload.checkpoint.catalog import Catalog
from fastreload.checkpoint.files import Location, is_local, locate

#: A path or a Hub id, with the revision.
Name = tuple[str, str | None]


@dataclass
class Origin:
    """The name may come to lead elsewhere, but the catalog keeps the files that were loaded."""

    #: What vLLM's configuration, or the last reload, called it.
    name: Name
    download_dir: str | None = None
    #: `None` if the model came from files that fastreload cannot read.
    catalog: Catalog | None = None
    #: Whether the weights are known to have come from these very bytes, and from any at all.
    is_certain: bool = False
    is_real: bool = True

    @property
    def full_name(self) -> str:
        """A Hub id, or else the path of the files, made absolute and free of links."""
        if not is_local(self.name[0]):
            return self.name[0]
        return str(self.place or Path(self.name[0]).resolve())

    @property
    def place(self) -> Path | None:
        """The folder or the file that was loaded, with links followed."""
        return self.catalog.locations[0].path if self.catalog else None

    def find(self, name: Name, *, asks_hub: bool) -> Path:
        """Return where a name leads now. Unless it `asks_hub`, the model's own Hub id stays put."""
        if self.place and name == self.name and not (asks_hub or is_local(name[0])):
            return self.place
        # vLLM's revision also carries the commit that it led to at start-up.
        revision = name[1] and str(name[1])
        return locate(name[0], revision, self.download_dir, with_settings=True).path.resolve()

    def open(self, place: Path) -> Catalog:
        """Open the checkpoint there, and choose its files by the rules that start-up used."""
        if not (self.catalog and self.place):
            return Catalog([Location(place)])
        if place == self.place:
            return self.catalog.reopened()
        return Catalog(
            [
                replace(source, path=place / source.path.relative_to(self.place))
                if source.path.is_relative_to(self.place)
                else source
                for source in self.catalog.locations
            ],
            self.catalog,
        )

    def as_loaded(self) -> Catalog:
        """Return the files that were loaded, even if moved or deleted, unless rewritten since."""
        if self.catalog and self.catalog.core.may_be_intact():
            return self.catalog
        return self.open(self.place or self.find(self.name, asks_hub=False))

    def move_to(self, catalog: Catalog) -> None:
        self.catalog, self.is_certain, self.is_real = catalog, True, True
