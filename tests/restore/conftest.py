import pytest
from fastreload.device import Limits
from fastreload.device.cuda import Cuda
from fastreload.device.host import Host
from restore.driver import DriverRuntime, build
from restore.late import LateRuntime


@pytest.fixture
def host():
    return Host(Limits())


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """The path of the stand-in for the CUDA driver."""
    return build(tmp_path_factory.mktemp("driver"))


@pytest.fixture(params=["host", "late-gpu", "ring"])
def device(request):
    """Each device, with so little staging that it must be used many times over."""
    limits, has_ring = Limits(staging_bytes=64 << 10), request.param == "ring"
    runtime = DriverRuntime(request.getfixturevalue("driver")) if has_ring else LateRuntime()
    device = Host(limits) if request.param == "host" else Cuda(limits, runtime)
    yield device
    runtime.check_left_clean()
    if has_ring and runtime.count("registrations"):
        assert device.ring_bytes, "torch had to make up for the ring"
