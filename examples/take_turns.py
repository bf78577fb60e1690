"""Servers share one GPU under your own schedule: python examples/take_turns.py URL URL [URL ...]

Start each with VLLM_PLUGINS=fastreload, --enable-sleep-mode and --load-format fastreload, and
put each to sleep before you start the next. The key comes from VLLM_API_KEY.
With FASTRELOAD_TAKE_TURNS=1, servers do all of this by themselves; see docs/operators.md.
"""

import json
import os
import sys
from typing import Any
from urllib.request import Request, urlopen

ROUNDS = 2


def post(server: str, route: str, body: object = None) -> Any:
    url = (server if "://" in server else f"http://{server}").rstrip("/").removesuffix("/v1")
    key = os.environ.get("VLLM_API_KEY", "")
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with urlopen(Request(f"{url}/v1/{route}", json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)


def main(*servers: str) -> None:
    for server in servers[1:]:
        post(server, "fastreload/sleep")
    order = servers * ROUNDS
    for serving, following in zip(order, order[1:] + order[:1], strict=True):
        report = post(serving, "fastreload/wake")
        # The next one's weights come off the disk while this one answers.
        post(following, "fastreload/prefetch")
        answer = post(
            serving, "completions", {"prompt": "10 11 12", "max_tokens": 3, "temperature": 0}
        )
        print(f"{serving} woke in {report['seconds']:.2f} s: {answer['choices'][0]['text']}")
        post(serving, "fastreload/sleep")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
