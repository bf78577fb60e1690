"""CUDA's virtual-memory and pinning calls, with the names and layouts of `cuda.h`."""

import ctypes
from ctypes import Structure, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint64, c_void_p
from functools import cache

_LOCATION_DEVICE = _ALLOCATION_PINNED = 1
_READ_WRITE = 3


class Location(Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class AllocationProp(Structure):
    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", Location),
        ("win32HandleMetaData", c_void_p),
        ("allocFlags", c_ubyte * 8),
    )


class AccessDesc(Structure):
    _fields_ = (("location", Location), ("flags", c_int))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = c_char_p()
        _library().cuGetErrorName(status, byref(text))
        raise RuntimeError(f"{name} failed with {(text.value or b'').decode()} ({status})")


def register(address: int, size: int) -> None:
    _call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), 0)


def unregister(address: int) -> None:
    _call("cuMemHostUnregister", c_void_p(address))


class Range:
    """Device addresses that stay reserved while the memory behind them comes and goes."""

    def __init__(self, device: int, nbytes: int) -> None:
        self._location = Location(_LOCATION_DEVICE, device)
        self._prop = AllocationProp(type=_ALLOCATION_PINNED, location=self._location)
        step, self._address, self._handle = c_size_t(), c_uint64(), c_uint64()
        _call("cuMemGetAllocationGranularity", byref(step), byref(self._prop), 0)
        self._size = c_size_t(-(-nbytes // step.value) * step.value)
        anywhere = no_flags = c_uint64(0)
        _call("cuMemAddressReserve", byref(self._address), self._size, step, anywhere, no_flags)
        #: Lets torch see the range as a tensor.
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (self._address.value, False),
            "version": 2,
        }

    def map(self) -> None:
        _call("cuMemCreate", byref(self._handle), self._size, byref(self._prop), c_uint64(0))
        _call("cuMemMap", self._address, self._size, c_size_t(0), self._handle, c_uint64(0))
        access = AccessDesc(self._location, _READ_WRITE)
        _call("cuMemSetAccess", self._address, self._size, byref(access), c_size_t(1))

    def unmap(self) -> None:
        _call("cuMemUnmap", self._address, self._size)
        _call("cuMemRelease", self._handle)

    def free(self) -> None:
        _call("cuMemAddressFree", self._address, self._size)
