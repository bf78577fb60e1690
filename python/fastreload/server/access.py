"""Who may wake a server, hold its turn or change its state."""

from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from ipaddress import ip_address
from typing import NamedTuple

from starlette.datastructures import URL, Headers
from starlette.types import Scope

#: A proxy that adds one of these has passed the call on for somebody else.
_FORWARDING_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-real-ip")
_CURE = "start the server with --api-key, and send the key"


class Denial(NamedTuple):
    """The answer to a caller who may not make a call."""

    status: HTTPStatus
    message: str


def denial(
    scope: Scope, has_key: Callable[[Headers], bool] | None, *, changes_state: bool
) -> Denial | None:
    """Judge a call that runs the model or changes state. `has_key` is `None` if there is no key.

    A key alone decides. Without one, anybody may run the model, as on a stock server, but only a
    program on this host may change state.
    """
    headers = Headers(scope=scope)
    if has_key:
        needs_key = Denial(HTTPStatus.UNAUTHORIZED, "This call needs the server's API key.")
        return None if has_key(headers) else needs_key
    if changes_state and not _is_from_this_host(scope, headers):
        text = f"With no API key, this route answers only its own host, with no proxy; {_CURE}."
        return Denial(HTTPStatus.FORBIDDEN, text)
    if changes_state and _is_from_another_page(scope, headers):
        text = f"With no API key, this route answers no web page of another origin; {_CURE}."
        return Denial(HTTPStatus.FORBIDDEN, text)
    return None


def _is_from_this_host(scope: Scope, headers: Headers) -> bool:
    if any(name in headers for name in _FORWARDING_HEADERS):
        return False
    own, peer = scope.get("server"), scope.get("client")
    # A Unix socket has a path and no port.
    if own and own[1] is None:
        return True
    # A program that calls one of its own host's addresses calls from that address.
    return bool(own and peer and (peer[0] == own[0] or _is_loopback(peer[0])))


def _is_from_another_page(scope: Scope, headers: Headers) -> bool:
    """A browser names the page's origin in every such call, and other programs name none.

    The server's own page, as at `/docs`, counts only under a loopback name. Anybody can point a
    name of their own at this host.
    """
    if "origin" not in headers:
        return False
    with suppress(ValueError):
        url = URL(headers["origin"])
        is_own = (url.scheme, url.netloc) == (scope["scheme"], headers.get("host"))
        return not (is_own and _is_loopback(url.hostname or ""))
    return True


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host.removeprefix("::ffff:")).is_loopback
    return host == "localhost"
