"""Our format for low-bit weights. It is the same on every processor, and takes `bits` + 0.5 bits for each weight.

A weight is `row scale × (step × level - 2^(bits - 1) × offset)`. A group of 32 inputs shares a step and an offset,
which are one byte each. A panel holds 16 outputs, so that a vector's lanes are outputs and no sum crosses lanes:

- for each group, `bits` lines of 64 bytes. A line has four levels for each output, as byte dot products need them.
  With 4 bits, the high halves of its bytes hold the next four levels;
- then, for each group, 16 steps and 16 offsets.
"""

GROUP, PANEL, LINE = 32, 16, 64
SCALE_BYTES = 2 * PANEL
INPUT_BYTES = GROUP + 8  # a group of one input row: its signed bytes, their scale, and what an offset of 1 adds


def panel_bytes(features: int, bits: int) -> int:
    return features // GROUP * (bits * LINE + SCALE_BYTES)


def largest_input(bits: int) -> int:
    """Without VNNI, x86 adds two products in 16 bits, which 8-bit weights would overflow with 8-bit inputs."""
    return 127 if bits == 4 else 63
