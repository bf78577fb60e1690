"""The `fastreload` command. Each module here is one subcommand, or one family of them."""

import argparse
import signal
import sys
from importlib.metadata import version

from fastreload.cli import bench, cache, inspect, ps, remote, turn
from fastreload.cli.output import printable
from fastreload.errors import Error


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fastreload", description="Fast, verified wakes from vLLM's level-2 sleep."
    )
    parser.add_argument("--version", action="version", version=version("fastreload"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (bench, inspect, remote, ps, turn, cache):
        module.add_to(commands.add_parser)
    argv = sys.argv[1:] if argv is None else argv
    ours, engine_flags = bench.split(argv[1:]) if argv[:1] == ["bench"] else (argv[1:], [])
    args = parser.parse_args([*argv[:1], *ours], argparse.Namespace(engine_flags=engine_flags))
    try:
        return args.run(args) or 0
    except BrokenPipeError:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
    except (Error, OSError) as error:
        print(f"fastreload: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
