"""Two servers share one GPU: python examples/take_turns.py URL URL

Start each with VLLM_PLUGINS=fastreload, --enable-sleep-mode and --load-format fastreload, and
put the first to sleep before you start the second. The key comes from VLLM_API_KEY.
"""

import json
import os
import sys
from typing import Any
from urllib.request import Request, urlopen


def post(server: str, route: str, body: object = None) -> Any:
    key = os.environ.get("VLLM_API_KEY", "")
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with urlopen(Request(f"{server}/v1/{route}", json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)


def main(serving: str, waiting: str) -> None:
    post(waiting, "fastreload/sleep")
    for _ in range(4):
        report = post(serving, "fastreload/wake")
        # The other's weights come off the disk while this one answers.
        post(waiting, "fastreload/prefetch")
        answer = post(
            serving, "completions", {"prompt": "10 11 12", "max_tokens": 3, "temperature": 0}
        )
        print(f"{serving} woke in {report['seconds']:.2f} s: {answer['choices'][0]['text']}")
        post(serving, "fastreload/sleep")
        serving, waiting = waiting, serving


if __name__ == "__main__":
    main(*sys.argv[1:])
