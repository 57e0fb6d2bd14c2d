"""Runs the unchanged kernels of cuda_src on the CPU, and catches what a GPU may hide.

kind.py      arrays that send the public API's calls here
machine.py   runs a plan under several schedules, which must agree bit for bit
memory.py    buffers between guard pages
launch.py    checks one launch as the driver would, and runs it
build.py     compiles with g++, with host/common/ptx.cuh in the place of the real one
host/        a fiber for each thread, and the twins of the PTX layer

Clusters run one after another, so races between them show only as a dependence on their order.
A NaN made by arithmetic has the host's sign and payload.
"""


class KernelError(AssertionError):
    """A plan or a kernel did something that is wrong on a GPU."""
