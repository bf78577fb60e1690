"""For a fork server to import: what every engine on this platform would spend seconds importing.

Importing it switches the platform on, and silences the process.
"""

import gc
import os
from contextlib import suppress
from importlib import import_module

from fastreload import cpu
from fastreload.engine import internals

_nowhere = os.open(os.devnull, os.O_WRONLY)
os.dup2(_nowhere, 1)
os.dup2(_nowhere, 2)
os.close(_nowhere)
cpu.activate()
# Imports make a million objects and little garbage.
gc.disable()
# An engine meets the same error again, and has a log to write it in.
with suppress(Exception):
    for _name in ("fastreload.cpu.worker", *internals.SLOW_IMPORTS):
        import_module(_name)
gc.freeze()
gc.enable()
