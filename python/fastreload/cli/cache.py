"""`fastreload cache`."""

import argparse
import os
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from fastreload.cli.output import printable, size
from fastreload.errors import Error, some
from fastreload.restore import cache


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser("cache", help="show images, or remove those that no engine is using")
    parser.add_argument("action", nargs="?", choices=("list", "prune"), default="list")
    parser.add_argument("--force", action="store_true", help="also prune images that hold updates")
    parser.add_argument(
        "--cache-dir",
        type=Path,
        default=os.environ.get("FASTRELOAD_CACHE_DIR", "").strip() or None,
        help="default: $FASTRELOAD_CACHE_DIR, $XDG_CACHE_HOME/fastreload or ~/.cache/fastreload",
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    folder = args.cache_dir.expanduser() if args.cache_dir else cache.default_folder()
    images, stuck = cache.listing(folder), []
    if not images:
        print(f"No images in {printable(str(folder))}.")
    # Later saves come later, so each image is shown with its last.
    saves = {path: save for save in cache.saves(images) for path in save.images.values()}
    for image in images:
        try:
            status = _prune(image, force=args.force) if args.action == "prune" else _status(image)
        except OSError as error:
            status = f"not removed: {error.strerror}"
            stuck.append(str(image.path))
        save = saves.get(image.path)
        line = f"{image.path.name}  {size(image.nbytes):>9}  {_owner(image)}  ({status})"
        if save:
            line += f"  save {save.sequence} of run {save.run}"
            line += f", {len(save.images)} of {len(save.members)} images here"
        saved = datetime.fromtimestamp(((save and save.saved_ns) or image.written_ns) / 1e9)
        print(printable(f"{line}  saved {saved:%Y-%m-%d %H:%M:%S}"))
    if args.action == "prune":
        cache.remove_abandoned(folder)
    if stuck:
        raise Error(f"{some(stuck)} cannot be removed; check the folder's permissions.")


def _owner(image: cache.Listed) -> str:
    if not image.labels:
        return "unknown" if image.error else "damaged" if image.damaged else "incomplete"
    labels = image.labels[0]
    return f"{labels.model} {labels.role}, rank {labels.rank}"


def _status(image: cache.Listed) -> str:
    if image.error:
        return f"cannot be read: {image.error}"
    return "in use" if image.in_use else "unused"


def _prune(image: cache.Listed, *, force: bool) -> str:
    if image.error or image.in_use:
        return _status(image)
    if image.holds_updates and not force:
        return "kept: it holds a trainer's updates, so removing it needs --force"
    return "removed" if cache.remove_if_unused(image.path) else "in use"
