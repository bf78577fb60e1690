"""`fastreload sleep`, `wake`, `prefetch` and `status`: they drive a running server."""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode, urlsplit
from urllib.request import Request, urlopen

from fastreload.cli.output import printable, size
from fastreload.errors import Error

_HELP = {
    "sleep": "put a server to sleep",
    "wake": "wake a server with the weights that it had",
    "prefetch": "have a server read ahead for its next wake",
    "status": "say whether a server is asleep, and how its last wake went",
}


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    for action, text in _HELP.items():
        parser = add_parser(action, help=text, epilog="The API key comes from VLLM_API_KEY.")
        parser.add_argument("url", metavar="URL", type=_server, help="as http://localhost:8000")
        parser.add_argument("--json", action="store_true", help="print the server's report")
        parser.add_argument(
            "--timeout", type=_seconds, default=3600, metavar="SECONDS", help="default: 3600"
        )
        if action == "sleep":
            parser.add_argument("--level", type=int, choices=(1, 2), default=2, help="default: 2")
            parser.add_argument(
                "--mode",
                choices=("wait", "abort"),
                default="wait",
                help="let requests in flight finish (the default), or abort them",
            )
        parser.set_defaults(run=partial(_run, action))


def _server(text: str) -> str:
    """Also takes `host:port`, and the `/v1` address that OpenAI clients are given."""
    url = urlsplit(text if "://" in text else f"http://{text}")
    try:
        is_plain = url.hostname and url.port != 0 and not (url.query or url.username)
    except ValueError:
        is_plain = False
    if url.scheme not in ("http", "https") or not is_plain:
        raise argparse.ArgumentTypeError(f"{text!r} is not an address like http://localhost:8000")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) <= 1e6:
        raise argparse.ArgumentTypeError("must be above 0 and at most 1000000")
    return seconds


def _run(action: str, args: argparse.Namespace) -> None:
    query = f"?{urlencode({'level': args.level, 'mode': args.mode})}" if action == "sleep" else ""
    report = _ask(args.url, action + query, "GET" if action == "status" else "POST", args.timeout)
    if args.json:
        print(json.dumps(report, indent=2))
    if not report["ok"]:
        raise Error(str(report.get("error")))
    if args.json:
        return
    if action == "wake":
        lines = [f"Awake: {_described(report)}"]
    elif action == "prefetch":
        lines = ["Reading ahead."]
    else:
        lines = _status(report)[: 1 if action == "sleep" else None]
    print("\n".join(map(printable, lines)))


def _status(report: dict[str, Any]) -> list[str]:
    lines = [f"Asleep at level {report['level']}." if report["asleep"] else "Awake."]
    for role, model in report["models"].items():
        lines.append(f"{role}: {model['state']}{', updated' * model['updated']}")
    if report["last"]:
        lines.append(f"last: {_described(report['last'])}")
    if report["refusal"] and not report["asleep"]:
        lines.append(f"paused: {report['refusal']}")
    return lines


def _described(report: dict[str, Any]) -> str:
    if not report["ok"]:
        return f"failed. {report['error']}"
    if not report["route"]:
        return "there was nothing to restore."
    checked = "verified" if report["verified"] else "not verified"
    amount = f"{size(report['bytes_read'])} in {report['seconds']:.2f} s"
    return f"{report['route']} of {amount}, {checked}."


def _ask(server: str, route: str, method: str, timeout: float) -> dict[str, Any]:
    request = Request(f"{server}/v1/fastreload/{route}", method=method)
    if key := os.environ.get("VLLM_API_KEY", "").strip():
        if not (key.isascii() and key.isprintable()):
            raise Error("VLLM_API_KEY holds a character that no header can; set it again.")
        # So that a redirect does not carry the key to another host.
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        try:
            reply = urlopen(request, timeout=timeout)
        except HTTPError as error:
            reply = error
        with reply:
            status, body = reply.status, reply.read()
    except TimeoutError:
        raise Error(f"{server} did not answer in {timeout:g} s; it may still finish.") from None
    except (OSError, HTTPException, ValueError) as error:
        cause = error.reason if isinstance(error, URLError) else error
        raise Error(f"{server} cannot be reached ({cause}); is the server running there?") from None
    if status == 401:
        problem = "refused the key in" if key else "needs a key; put it in"
        raise Error(f"{server} {problem} VLLM_API_KEY.")
    if status == 404:
        raise Error(f"{server} has no fastreload routes; start it with VLLM_PLUGINS=fastreload.")
    try:
        report: dict[str, Any] = json.loads(body)
        report["ok"]
    except (ValueError, LookupError, TypeError):
        raise Error(f"{server} answered {status} with no report; check the address.") from None
    return report
