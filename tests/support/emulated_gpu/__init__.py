"""A GPU for machines without one: `python -m tests.support.emulated_gpu COMMAND…`.

torch finds a CUDA device, so the product takes its GPU paths, on torch's own allocator, streams and events. Every
kernel is computed on the CPU, and a Triton kernel by its reference. `docs/development.md` lists what that can detect.
"""
