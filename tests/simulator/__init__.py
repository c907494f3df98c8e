"""Runs the kernels' PTX on a CPU, for tests. docs/simulator.md says how to use it.

cache.py       compiles and links, and keeps the results by their contents
build.py       the runtime, the library and each kernel, as the simulator needs them
gpu.py         the simulated GPU, put in the place of the real one
selection.py   which tests run in it
ptx/           reads PTX
machine/       warps, blocks and memories, and the order in which they run
instructions/  what each instruction does
runtime/       the stand-in for the CUDA runtime
specimens/     the kernels of test_simulator.py
"""

from simulator.build import Build, is_available, load_cuda_source, runtime
from simulator.gpu import Fault, Gpu, Graph

__all__ = ["Build", "Fault", "Gpu", "Graph", "is_available", "load_cuda_source", "runtime"]
