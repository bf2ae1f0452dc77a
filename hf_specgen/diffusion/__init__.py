"""PSD (arXiv 2605.15609): speculative decoding for masked diffusion language models. It is approximate."""
