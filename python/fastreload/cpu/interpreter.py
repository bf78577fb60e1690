"""Spares Triton's interpreter, which runs the sampler here, some work that it would repeat.

It patches Triton's language again at each call from one kernel to another, though one patch for
each module lasts until the launch ends.
"""

from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def install() -> None:
    from triton.runtime import interpreter

    stock_launch, stock_patch = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched: set[int] = set()

    def launch(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return stock_launch(*args, **kwargs)

    def patch(kernel: Callable[..., Any]) -> Any:
        if id(kernel.__globals__) in patched:
            return None
        patched.add(id(kernel.__globals__))
        return stock_patch(kernel)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch, patch
