"""Tree attention for CUDA devices."""
