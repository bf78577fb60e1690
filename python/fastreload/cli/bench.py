"""`fastreload bench`."""

import argparse
import json
import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from fastreload.errors import Error

#: Our own flags, and how many values each takes. Any other is vLLM's.
_FLAGS = {
    **dict.fromkeys(("--checkpoint", "--json", "--plot", "--runs", "--switch", "--tokens"), 1),
    **dict.fromkeys(("--cold", "--direct", "--help", "-h"), 0),
}
_SET_BY_US = ("--load-format", "--worker-extension-cls", "--model")


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "bench",
        help="sleep and wake a real engine each way, side by side",
        description="Starts real engines, then sleeps and wakes them each way, side by side.",
        epilog="Any other flag is one of vLLM's engine flags. Put MODEL before those.",
    )
    parser.add_argument(
        "model", metavar="MODEL", nargs="?", help="folder or Hub id (default: a generated one)"
    )
    parser.add_argument("--cold", action="store_true", help="also wake with the files uncached")
    parser.add_argument(
        "--direct", action="store_true", help="add a row with VLLM_RELOAD_MODE=direct, or fail"
    )
    kinds, text = parser.add_mutually_exclusive_group(), "time switches between MODEL and OTHER"
    kinds.add_argument("--switch", metavar="OTHER", help=f"{text}, in two servers")
    kinds.add_argument("--checkpoint", metavar="OTHER", help=f"{text}, in one server")
    parser.add_argument("--runs", type=int, default=5, help="timed wakes of each kind (default: 5)")
    parser.add_argument("--tokens", type=int, default=8, help="to decode, or 0 (default: 8)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every measurement here")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw the result here")
    parser.set_defaults(run=partial(_run, parser))


def split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Ours and vLLM's. argparse would take the value of a flag it does not know for MODEL."""
    ours: list[str] = []
    theirs: list[str] = []
    into, values = ours, 0
    for word in argv:
        if word.startswith("-") and not values:
            name, equals, _ = word.partition("=")
            into = ours if name in _FLAGS else theirs
            values = 0 if equals else _FLAGS.get(name, 0)
        else:
            values = 0
        into.append(word)
    return ours, theirs


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.runs < 1 or args.tokens < 0:
        parser.error("--runs must be at least 1, and --tokens at least 0")
    for flag in args.engine_flags:
        if (name := flag.partition("=")[0].replace("_", "-")) in _SET_BY_US:
            parser.error(f"{name} is set by the benchmark itself")
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error("--plot must name a .png, .svg or .pdf file")
    other = args.checkpoint if args.switch is None else args.switch
    if other is not None and (args.model is None or args.cold or args.direct or args.plot):
        parser.error("--switch and --checkpoint need MODEL, and take no --cold, --direct or --plot")
    _check_ready(args)

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    from fastreload.bench import run, show, switch
    from fastreload.bench.child import UsageError

    modes = ["warm", "cold"] if args.cold else ["warm"]
    settings = run.Settings(
        args.model, args.engine_flags, args.runs, modes, args.tokens, args.direct
    )
    stderr, columns = Console(stderr=True), (BarColumn(), TimeElapsedColumn())
    label = TextColumn("{task.description}")
    with Progress(*columns, label, console=stderr, transient=True, refresh_per_second=1) as bar:
        task = bar.add_task("", total=None, completed=-1)

        def advance(step: str, steps: int) -> None:
            bar.update(task, advance=1, total=steps, description=step)
            if not stderr.is_terminal:
                stderr.print(f"[{bar.tasks[0].completed + 1:.0f}/{steps}] {step}")

        try:
            if other is None:
                result = run.run(settings, advance)
            else:
                measure = switch.in_two_servers if args.switch else switch.in_one_server
                tell = partial(advance, steps=(args.runs + 3) * (2 if args.switch else 1) + 1)
                models = [args.model, other]
                with closing(switch.Servers(models, args.engine_flags, args.runs, tell)) as servers:
                    result = measure(servers)
        except UsageError as error:
            parser.exit(2, f"{error}\n")
    print(show.tables(result) if other is None else show.switch_table(result))
    if args.json:
        args.json.write_text(json.dumps(result, indent=2) + "\n")
    if args.plot:
        show.plot(result, args.plot)


def _check_ready(args: argparse.Namespace) -> None:
    """What would otherwise fail only after minutes."""
    if not find_spec("vllm"):
        raise Error("bench needs vLLM and Python 3.11 or later; install 'fastreload[vllm]'.")
    if args.plot and not find_spec("matplotlib"):
        raise Error("--plot needs matplotlib; install 'fastreload[plot]'.")
    for path in filter(None, (args.json, args.plot)):
        if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise Error(f"{str(path)!r} cannot be written; name a file in a folder that exists.")
    for model in filter(None, (args.model, args.switch, args.checkpoint)):
        from fastreload.checkpoint.catalog import Catalog
        from fastreload.checkpoint.files import is_local, locate

        if is_local(model):
            Catalog([locate(model)])
