"""Text for a terminal."""

from rich import filesize


def printable(text: str) -> str:
    """Escape what a terminal would act on, since names come from other people's files."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def size(nbytes: int) -> str:
    return filesize.decimal(nbytes, precision=2)
