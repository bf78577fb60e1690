"""`fastreload cache`."""

import argparse
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path

from fastreload.cli.output import printable, size
from fastreload.errors import Error, some
from fastreload.restore import cache, runs


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser("cache", help="show images, or remove those that no engine is using")
    parser.add_argument("action", nargs="?", choices=("list", "prune"), default="list")
    parser.add_argument("--force", action="store_true", help="also prune trainers' saves")
    parser.add_argument(
        "--run", dest="run_name", metavar="NAME", help="only this run's saves, by name or by id"
    )
    parser.add_argument("--dry-run", action="store_true", help="only say what prune would remove")
    add_folder_to(parser)
    parser.set_defaults(run=_run)


def add_folder_to(parser: argparse.ArgumentParser) -> None:
    text = "default: $FASTRELOAD_CACHE_DIR, $XDG_CACHE_HOME/fastreload or ~/.cache/fastreload"
    parser.add_argument("--cache-dir", metavar="DIR", help=text)


def _run(args: argparse.Namespace) -> None:
    folder = cache.chosen_folder(args.cache_dir)
    images, stuck, name = cache.listing(folder), [], args.run_name
    # Later saves come later, so each image is shown with its last.
    saves = {path: save for save in cache.saves(images) for path in save.images.values()}
    if name is not None:
        images = [i for i in images if any(each.is_of_run(name) for each in i.labels)]
        if not (images or any(each.labels.is_of_run(name) for each in runs.read(folder))):
            raise Error(f"{str(folder)!r} has no save of a run {name!r}; see `fastreload cache`.")
    if not images:
        print(f"No images in {printable(str(folder))}.")
    judge = partial(_prune, args=args) if args.action == "prune" else _status
    for image in images:
        try:
            status = judge(image)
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
    if args.action == "prune" and not args.dry_run:
        cache.remove_abandoned(folder)
        if args.force or name is not None:
            _prune_records(folder, name)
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


def _prune(image: cache.Listed, args: argparse.Namespace) -> str:
    if image.error or image.in_use:
        return _status(image)
    if args.run_name is not None:
        if not all(labels.is_of_run(args.run_name) for labels in image.labels):
            return "kept: another run's save has it too"
    elif image.holds_updates and not args.force:
        return "kept: it holds a trainer's updates, so removing it needs --force"
    if args.dry_run:
        return "would be removed"
    return "removed" if cache.remove_if_unused(image.path) else "in use"


def _prune_records(folder: Path, name: str | None) -> None:
    """A record stays while its run has an image, or `latest` could take that for the last."""
    left = {
        each.run_key for image in cache.listing(folder) for each in image.labels if each.updates
    }
    for record in runs.read(folder):
        if record.labels.run_key not in left and (name is None or record.labels.is_of_run(name)):
            cache.remove_if_unused(record.path)
