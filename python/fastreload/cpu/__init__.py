"""`FASTRELOAD_CPU=1`: the official vLLM wheel on a CPU, with a sleep that really frees memory."""

import os

from fastreload import units

_ENVIRONMENT = {
    "FASTRELOAD_CPU": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
}


def activate() -> None:
    """Switch the platform on, here and in child processes. Call it before importing vLLM."""
    os.environ.update(_ENVIRONMENT)


def is_asked_for() -> bool:
    text = os.environ.get("FASTRELOAD_CPU", "").strip()
    return bool(units.read(units.Flag, "FASTRELOAD_CPU", text or False))


def platform_plugin() -> str | None:
    """The `vllm.platform_plugins` entry point."""
    if not is_asked_for():
        return None
    activate()
    return "fastreload.cpu.platform.Platform"
