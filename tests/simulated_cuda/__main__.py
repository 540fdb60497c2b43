"""Runs a module on the simulated device: `python -m tests.simulated_cuda layerfeed generate …`."""

import runpy
import sys

from tests import simulated_cuda

try:
    simulated_cuda.load_for_a_program()
except simulated_cuda.UnavailableError as error:
    sys.exit(f"There is no simulated device: {error}.")
print("The GPU is simulated, so no time that follows is that of a GPU.", file=sys.stderr)
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
