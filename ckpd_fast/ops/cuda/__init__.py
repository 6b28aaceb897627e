"""The CUDA kernels of `csrc/cuda`: compiled on first use by the NVRTC that comes with PyTorch, so no nvcc is needed."""

from ckpd_fast.ops.cuda.launches import open_gpu

__all__ = ["open_gpu"]
