"""`fastreload sleep`, `wake`, `reload`, `prefetch` and `status`: they drive running servers."""

import argparse
import json
import os
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx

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
_PARAMETERS = ("level", "mode", "until", "model")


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
        timeout = "10s" if action == "status" else "1h"
        parser.add_argument(
            "--timeout",
            type=_seconds,
            default=timeout,
            metavar="SECONDS",
            help=f"default: {timeout}",
        )
        if action == "sleep":
            parser.add_argument(
                "--until-request",
                dest="until",
                action="store_const",
                const="request",
                help="let the next request wake it, as after idling",
            )
            parser.add_argument("--level", type=int, choices=(1, 2), default=2, help="default: 2")
        if action == "reload":
            parser.add_argument("--model", metavar="NAME", help="default: the server's own")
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
    query = {key: value for key in _PARAMETERS if (value := vars(args).get(key)) is not None}
    report = _ask(args.urls[0], action, query, args.timeout)
    if args.json:
        print(json.dumps(report, indent=2))
    if not report["ok"]:
        raise Error(str(report.get("error")))
    if not args.json:
        print("\n".join(map(printable, _in_words(action, report))))
    if action == "status" and (problem := status.problem(report)):
        raise Error(problem)


def _in_words(action: str, report: dict[str, Any]) -> list[str]:
    if action == "wake":
        return [f"Awake: {status.described(report)}"]
    if action == "reload":
        return [status.rolled_out(report)]
    if action == "prefetch":
        return ["Reading ahead."]
    return status.lines(report)[: 1 if action == "sleep" else None]


def _compare(args: argparse.Namespace) -> None:
    """One server that does not answer must not hide the others."""

    def ask(url: str) -> dict[str, Any]:
        try:
            return {"url": url} | _ask(url, "status", {}, args.timeout)
        except Error as error:
            return {"url": url, "ok": False, "error": str(error)}

    with ThreadPoolExecutor(len(args.urls)) as pool:
        reports = list(pool.map(ask, args.urls))
    print(json.dumps(reports, indent=2) if args.json else status.compared(reports))
    if errors := list(filter(None, map(status.problem, reports))):
        raise Error(" ".join(errors))


def _ask(server: str, action: str, query: dict[str, Any], timeout: float) -> dict[str, Any]:
    key = os.environ.get("VLLM_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise Error("VLLM_API_KEY holds a character that no header can; set it again.")
    method, url = "GET" if action == "status" else "POST", f"{server}/v1/fastreload/{action}"
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    # With a transport of its own it uses no proxy, which would see the key and hide the caller.
    transport = httpx.HTTPTransport(verify=ssl.create_default_context())
    try:
        with httpx.Client(transport=transport, timeout=timeout) as client:
            reply = client.request(method, url, params=query, headers=headers)
    except httpx.TimeoutException:
        raise Error(f"{server} did not answer in {timeout:g} s; it may still finish.") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise Error(f"{server} cannot be reached ({error}); is the server running there?") from None
    code = reply.status_code
    if code == 401:
        problem = "refused the key in" if key else "needs a key; put it in"
        raise Error(f"{server} {problem} VLLM_API_KEY.")
    if code == 403:
        raise Error(
            f"{server} has no API key, so it obeys only its own host; run this there, or start "
            "the server with --api-key and put the key in VLLM_API_KEY."
        )
    if code == 404 and b'"ok"' not in reply.content:
        raise Error(f"{server} has no fastreload routes; start it with VLLM_PLUGINS=fastreload.")
    try:
        report: dict[str, Any] = reply.json()
        report["ok"]
    except (ValueError, LookupError, TypeError):
        raise Error(f"{server} answered {code} with no report; check the address.") from None
    return report
