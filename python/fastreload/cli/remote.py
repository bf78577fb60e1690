"""`fastreload sleep`, `wake`, `reload`, `prefetch` and `status`: they drive running servers."""

import argparse
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from fastreload import units
from fastreload.cli import status
from fastreload.cli.output import printable
from fastreload.errors import Error

_HELP = {
    "sleep": "put a server to sleep",
    "wake": "wake a server with the weights that it had",
    "reload": "have a server serve what its model's path holds now",
    "prefetch": "have a server read ahead for its next wake",
    "status": "say what servers are doing, and which of them holds the GPU",
}


def add_to(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    for action, text in _HELP.items():
        parser = add_parser(action, help=text, epilog="The API key comes from VLLM_API_KEY.")
        parser.add_argument(
            "urls",
            metavar="URL",
            type=_server,
            nargs="+" if action == "status" else 1,
            help="as http://localhost:8000",
        )
        parser.add_argument("--json", action="store_true", help="print the server's report")
        parser.add_argument(
            "--timeout", type=_seconds, default=3600, metavar="SECONDS", help="default: 1h"
        )
        if action == "sleep":
            parser.add_argument("--level", type=int, choices=(1, 2), default=2, help="default: 2")
        if action in ("sleep", "reload"):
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
    try:
        return float(units.read(units.SecondsAboveZero, "it", text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _run(action: str, args: argparse.Namespace) -> None:
    if len(args.urls) > 1:
        _compare(args)
        return
    query = urlencode({key: value for key, value in vars(args).items() if key in ("level", "mode")})
    route, method = f"{action}?{query}".rstrip("?"), "GET" if action == "status" else "POST"
    report = _ask(args.urls[0], route, method, args.timeout)
    if args.json:
        print(json.dumps(report, indent=2))
    if not report["ok"]:
        raise Error(str(report.get("error")))
    if args.json:
        return
    if action == "wake":
        lines = [f"Awake: {status.described(report)}"]
    elif action == "reload":
        lines = [status.rolled_out(report)]
    elif action == "prefetch":
        lines = ["Reading ahead."]
    else:
        lines = status.lines(report)[: 1 if action == "sleep" else None]
    print("\n".join(map(printable, lines)))


def _compare(args: argparse.Namespace) -> None:
    """One server that does not answer must not hide the others."""

    def ask(url: str) -> dict[str, Any]:
        try:
            return {"url": url} | _ask(url, "status", "GET", args.timeout)
        except Error as error:
            return {"url": url, "ok": False, "error": str(error)}

    with ThreadPoolExecutor(len(args.urls)) as pool:
        reports = list(pool.map(ask, args.urls))
    print(json.dumps(reports, indent=2) if args.json else "\n".join(status.table(reports)))
    if errors := [str(report.get("error")) for report in reports if not report["ok"]]:
        raise Error(" ".join(errors))


def _ask(server: str, route: str, method: str, timeout: float) -> dict[str, Any]:
    request = Request(f"{server}/v1/fastreload/{route}", method=method)
    if key := os.environ.get("VLLM_API_KEY", "").strip():
        if not (key.isascii() and key.isprintable()):
            raise Error("VLLM_API_KEY holds a character that no header can; set it again.")
        # So that a redirect does not carry the key to another host.
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        try:
            # A proxy that the environment names would see the key, and hide where the call is from.
            reply = build_opener(ProxyHandler({})).open(request, timeout=timeout)
        except HTTPError as error:
            reply = error
        with reply:
            code, body = reply.status, reply.read()
    except TimeoutError:
        raise Error(f"{server} did not answer in {timeout:g} s; it may still finish.") from None
    except (OSError, HTTPException, ValueError) as error:
        cause = error.reason if isinstance(error, URLError) else error
        raise Error(f"{server} cannot be reached ({cause}); is the server running there?") from None
    if code == 401:
        problem = "refused the key in" if key else "needs a key; put it in"
        raise Error(f"{server} {problem} VLLM_API_KEY.")
    if code == 403:
        raise Error(
            f"{server} has no API key, so it obeys only its own host; run this there, or start "
            "the server with --api-key and put the key in VLLM_API_KEY."
        )
    if code == 404:
        raise Error(f"{server} has no fastreload routes; start it with VLLM_PLUGINS=fastreload.")
    try:
        report: dict[str, Any] = json.loads(body)
        report["ok"]
    except (ValueError, LookupError, TypeError):
        raise Error(f"{server} answered {code} with no report; check the address.") from None
    return report
