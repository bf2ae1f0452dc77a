"""Linear layers and attention for x86 processors with AVX2 or AVX-512."""
