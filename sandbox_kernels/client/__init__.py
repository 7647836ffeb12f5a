"""Using sandboxed kernels from a program: finding a kernelspec, starting it, and running notebooks."""
