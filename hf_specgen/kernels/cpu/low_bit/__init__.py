"""Kernels for weights of 4 or 8 bits: our own format for drafts, and bitsandbytes' for targets."""
