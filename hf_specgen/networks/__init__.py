"""The small neural networks that drafters and verifiers use."""
