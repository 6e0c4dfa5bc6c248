"""The back end for NVIDIA GPUs: Triton kernels, with PyTorch's own for products and sorts."""
