"""The Triton kernels, one per module. The op of the same name has the reference and the launch.

`optica.ops.launch` imports a module only to run its kernel, so Triton is an optional dependency.
A pointer argument that is None removes its part of a kernel at compile time.
"""
