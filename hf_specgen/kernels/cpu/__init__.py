"""Linear layers and attention for x86 processors with AVX2 or AVX-512, and for 64-bit ARM."""
