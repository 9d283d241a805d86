"""Python runs this as it starts, if this folder is on its path. It gives the process its cards once torch is there."""

import ctypes
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

_ADAPTERS = {
    "torch": "tests.simulator.cuda",
    "bitsandbytes": "tests.simulator.bitsandbytes",
    "triton.runtime.interpreter": "tests.simulator.interpreter",
    "torch._inductor.runtime.triton_heuristics": "tests.simulator.inductor",
}


class _AdaptOnImport:
    def __init__(self):
        self._is_finding = False

    def find_spec(self, name, path=None, target=None):
        if name not in _ADAPTERS or self._is_finding:
            return None
        self._is_finding = True
        spec = find_spec(name)
        self._is_finding = False
        execute = spec.loader.exec_module

        def execute_and_adapt(module):
            ctypes.CDLL(os.environ["SIMULATOR_LIBRARY"])  # first, since torch looks for a CUDA runtime only once
            execute(module)
            import_module(_ADAPTERS[name]).install(module)

        spec.loader.exec_module = execute_and_adapt
        return spec


sys.path.append(str(Path(__file__).parents[3]))
sys.meta_path.insert(0, _AdaptOnImport())
