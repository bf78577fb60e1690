import inspect

import pytest
from turns.fake import simulate


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs each `async` test here in simulated time."""
    if inspect.iscoroutinefunction(test := pyfuncitem.obj):
        simulate(
            test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters})
        )
        return True
    return None
