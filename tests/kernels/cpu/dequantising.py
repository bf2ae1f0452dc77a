"""Shared with check_neon.py, so it imports neither pytest nor bitsandbytes."""

import torch

from hf_specgen.kernels.cpu.low_bit.format import GROUP, PANEL


def dequantised(low_bit):
    """By the description in format.py."""
    bits, groups = low_bit.bits, low_bit.features // GROUP
    panels = low_bit._levels.reshape(-1, groups * (bits * 64 + 32)).int()
    levels = panels[:, : groups * bits * 64].reshape(-1, groups, bits, PANEL, 4)
    levels = torch.cat([levels & 15, levels >> 4], dim=-1) if bits == 4 else levels
    levels = levels.permute(0, 3, 1, 2, 4).reshape(-1, groups, GROUP)
    steps, offsets = panels[:, groups * bits * 64 :].reshape(-1, groups, 2, PANEL).permute(2, 0, 3, 1).flatten(1, 2)
    whole = (steps[..., None] * levels - 2 ** (bits - 1) * offsets[..., None]).flatten(1)
    return (whole * low_bit._per_output[0, :, None])[: low_bit.outputs]
