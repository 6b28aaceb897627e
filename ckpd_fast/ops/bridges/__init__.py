"""How the ops reach code that is not PyTorch: our C libraries, Triton, and the kernels of mamba-ssm."""
