"""A compiler from JAX's trace to one native function for the CPU, by way of LLVM.

A call into XLA costs 50 microseconds before any arithmetic, and each of its kernels a few more.
That is most of the time of a small network, whether it acts or learns. With a large one, XLA wakes
its threads for each kernel, and copies what it could leave in place. The same trace as one function
costs about what its arithmetic does. Whatever this cannot compile goes to XLA.
"""
