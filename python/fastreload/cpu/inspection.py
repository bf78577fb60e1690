"""Lets vLLM inspect a new architecture in a fork, and not in a new interpreter.

A new interpreter spends most of its time importing vLLM again. The inspection still needs a
process of its own, since a model's module must not be imported before the worker patches torch.
"""

import os
import pickle
import signal
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from fastreload.engine import internals

#: A fork can inherit a lock that another thread was holding.
_PATIENCE_SECONDS = 60


@cache
def install() -> None:
    registry = internals.registry
    registry._run_in_subprocess = partial(run_in_fork, otherwise=registry._run_in_subprocess)


def run_in_fork(call: Callable[[], Any], *, otherwise: Callable[[Callable[[], Any]], Any]) -> Any:
    """The result of `call`. If the fork fails in any way, `otherwise` is given the call."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_PATIENCE_SECONDS)
            # OpenMP's threads do not survive a fork.
            torch.set_num_threads(1)
            with os.fdopen(writing, "wb") as pipe:
                pickle.dump(call(), pipe)
            status = 0
        finally:
            os._exit(status)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        result = pipe.read()
    return otherwise(call) if os.waitpid(pid, 0)[1] else pickle.loads(result)
