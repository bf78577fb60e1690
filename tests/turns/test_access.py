"""Who may change a server's state, for peers that a test on one host cannot be."""

import pytest
from fastreload.server import access

LOCAL = ("127.0.0.1", "127.0.0.1")


def status(ends=LOCAL, has_key=None, changes_state=True, **headers):
    peer, own = ends
    pairs = [(name.replace("_", "-").encode(), text.encode()) for name, text in headers.items()]
    scope = {"type": "http", "scheme": "http", "headers": pairs}
    scope |= {"client": peer and (peer, 50000), "server": (own, 8000 if peer else None)}
    denial = access.denial(scope, has_key, changes_state=changes_state)
    return denial.status if denial else 200


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        (LOCAL, 200),
        (("127.0.0.1", "127.0.1.1"), 200),
        (("::1", "::1"), 200),
        (("::ffff:127.0.0.1", "::ffff:127.0.1.1"), 200),
        (("192.0.2.1", "192.0.2.1"), 200),
        ((None, "/run/vllm.sock"), 200),
        (("192.0.2.2", "192.0.2.1"), 403),
        (("::ffff:192.0.2.2", "::ffff:192.0.2.1"), 403),
    ],
)
def test_with_no_key_only_the_servers_own_host_changes_its_state(ends, expected):
    assert (status(ends), status(ends, changes_state=False)) == (expected, 200)


@pytest.mark.parametrize("header", ["x_forwarded_for", "forwarded", "x_real_ip", "via"])
def test_a_proxy_on_the_same_host_does_not_make_its_callers_local(header):
    assert status(**{header: "127.0.0.1"}) == 403


@pytest.mark.parametrize(
    ("origin", "host", "expected"),
    [
        ("http://localhost:8000", "localhost:8000", 200),
        ("http://[::1]:8000", "[::1]:8000", 200),
        ("http://localhost:3000", "localhost:8000", 403),
        ("https://localhost:8000", "localhost:8000", 403),
        ("http://page.invalid", "localhost:8000", 403),
        # A name that somebody has pointed at this host.
        ("http://page.invalid:8000", "page.invalid:8000", 403),
        *((origin, "localhost:8000", 403) for origin in ("null", "", "http://[")),
    ],
)
def test_with_no_key_only_the_servers_own_page_changes_its_state(origin, host, expected):
    assert status(origin=origin, host=host) == expected


@pytest.mark.parametrize("changes_state", [True, False])
def test_with_a_key_nothing_else_counts(changes_state):
    def has_key(headers):
        return "key" in headers

    assert status(LOCAL, has_key, changes_state) == 401
    far = ("192.0.2.2", "192.0.2.1")
    assert status(far, has_key, changes_state, key="1", origin="http://page.invalid") == 200
