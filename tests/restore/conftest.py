import pytest
from fastreload.device import Limits
from fastreload.device.cuda import Cuda
from fastreload.device.host import Host
from restore.late import LateRuntime


@pytest.fixture
def host():
    return Host(Limits())


@pytest.fixture(params=["host", "late-gpu"])
def device(request):
    """Each device, with so little staging that it must be used many times over."""
    limits, runtime = Limits(staging_bytes=64 << 10), LateRuntime()
    yield Host(limits) if request.param == "host" else Cuda(limits, runtime)
    runtime.check_left_clean()
