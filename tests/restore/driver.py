"""A late GPU that also has a driver, which is built from `driver.c`."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

from fastreload import _core
from restore.late import LateRuntime

DEVICE_BIT = 1 << 62
#: Not the first, which a caller that ignored the number would get.
DEVICE = 1


def build(folder):
    library, source = folder / "libcuda.so.1", Path(__file__).with_suffix(".c")
    flags = ["-shared", "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    return library


class DriverRuntime(LateRuntime):
    """Every storage is on the device, but for those whose addresses are in `on_host`."""

    def __init__(self, built, **options):
        super().__init__(**options)
        # A copy of the library has a state of its own.
        self.path = str(shutil.copy(built, tempfile.mkdtemp(dir=built.parent)))
        self.library, self.on_host = ctypes.CDLL(self.path), set()

    def count(self, name):
        return ctypes.c_int64.in_dll(self.library, name).value

    @property
    def fault(self):
        """The first thing that the driver's documentation forbids."""
        return (ctypes.c_char * 256).in_dll(self.library, "fault").value.decode()

    def fail(self, call, after=0):
        self.library.fail(call.encode(), after)

    def spoil_copies(self):
        ctypes.c_int64.in_dll(self.library, "spoils").value = 1

    def ring(self, limit, threads):
        return _core.Ring(self.path, DEVICE, limit, threads)

    def address(self, storage):
        if storage.data_ptr() in self.on_host:
            return None
        address = storage.data_ptr() | DEVICE_BIT
        self.library.allocate(DEVICE, ctypes.c_uint64(address), ctypes.c_uint64(storage.nbytes))
        return address

    def synchronize(self):
        # The driver's first, so that they come after none of torch's work by luck.
        self.library.synchronize(DEVICE)
        super().synchronize()

    def check_left_clean(self):
        super().check_left_clean()
        assert (self.fault, self.library.is_pinned_memory_mapped()) == ("", 1)
        assert [self.count(n) for n in ("running_copies", "live_handles", "pushed")] == [0, 0, 0]
