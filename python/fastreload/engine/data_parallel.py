"""Lets a caller hear from every data-parallel engine. vLLM returns only the first one's reply."""

from functools import cache, wraps
from typing import Any

from vllm.v1.engine.core_client import DPLBAsyncMPClient


@cache
def install() -> None:
    stock = DPLBAsyncMPClient.collective_rpc_async

    @wraps(stock)
    async def collective_rpc_async(
        client: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not (isinstance(method, str) and method.startswith(("fastreload_", "_fastreload_"))):
            return await stock(client, method, timeout, args, kwargs)
        call = ("collective_rpc", method, timeout, args, kwargs)
        return [rank for engine in await client.call_utility_all_async(*call) for rank in engine]

    DPLBAsyncMPClient.collective_rpc_async = collective_rpc_async
