"""`fastreload cache`."""

import argparse
from collections.abc import Callable
from pathlib import Path

from fastreload.cli.output import printable, size
from fastreload.restore import cache


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser("cache", help="show images, or remove those that no engine is using")
    parser.add_argument("action", nargs="?", choices=("list", "prune"), default="list")
    parser.add_argument("--force", action="store_true", help="also prune images that hold updates")
    parser.add_argument(
        "--cache-dir", type=Path, default=cache.default_folder(), help="default: %(default)s"
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    images = list(cache.listing(args.cache_dir))
    if not images:
        print(f"No images in {printable(str(args.cache_dir))}.")
    for image in images:
        status = "in use" if image.in_use else "unused"
        if args.action == "prune" and not image.in_use:
            if image.holds_updates and not args.force:
                status = "kept: it holds a trainer's updates, so removing it needs --force"
            else:
                status = "removed" if cache.remove_if_unused(image.path) else "in use"
        labels = image.labels
        what = f"{labels.get('model')} {labels.get('role')}, rank {labels.get('rank')}"
        line = f"{image.path.name}  {size(image.nbytes):>9}  {what if labels else 'incomplete'}"
        print(printable(f"{line}  ({status})"))
