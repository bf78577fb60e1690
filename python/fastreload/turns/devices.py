"""Names GPUs by CUDA's own UUIDs, which tell MIG slices apart and follow CUDA's order.

A process that has asked CUDA cannot fork a worker any more, so this file runs as a program.
"""

import ctypes
import subprocess
import sys
import uuid
from functools import cache


@cache
def visible() -> list[str]:
    """Name the GPUs that this process would see, in CUDA's order. There may be none."""
    command = [sys.executable, "-I", "-S", __file__]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()


def _print_all() -> None:
    driver, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return
    for index in range(count.value):
        found = ctypes.create_string_buffer(16)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetUuid_v2(found, device)
        print(f"GPU-{uuid.UUID(bytes=found.raw)}")


if __name__ == "__main__":
    _print_all()
