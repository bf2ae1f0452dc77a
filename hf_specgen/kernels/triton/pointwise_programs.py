# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as instructions, so its tensors and pointers have none.
"""The device code of the small fused kernels. They round at the same steps as the operators that they replace."""

import triton
import triton.language as tl


@triton.jit
def _rounded(values, like):
    return values.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def rms_norm(
    inputs, weight, result, epsilon, size: tl.constexpr, block: tl.constexpr, offset: tl.constexpr, rounds: tl.constexpr
):
    """A program takes one row. `offset` is added to the weight, and with `rounds` the row is rounded before that."""
    channel = tl.arange(0, block)
    place, used = tl.program_id(0).to(tl.int64) * size + channel, channel < size
    row = tl.load(inputs + place, mask=used, other=0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, axis=0) / size + epsilon)
    if rounds:
        row = _rounded(row, result)
    row *= tl.load(weight + channel, mask=used, other=0.0).to(tl.float32) + offset
    tl.store(result + place, row.to(result.dtype.element_ty), mask=used)


@triton.jit
def gated(gate, up, result, count, block: tl.constexpr, gelu: tl.constexpr):
    """SiLU, or GELU in its form with tanh, of `gate`, times `up`."""
    place = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    used = place < count
    values = tl.load(gate + place, mask=used, other=0.0).to(tl.float32)
    inner = values
    if gelu:  # (1 + tanh(x)) / 2 is sigmoid(2x)
        inner = 1.5957691216057308 * (values + 0.044715 * values * values * values)
    values = _rounded(values * tl.sigmoid(inner), result) * tl.load(up + place, mask=used, other=0.0).to(tl.float32)
    tl.store(result + place, values.to(result.dtype.element_ty), mask=used)


@triton.jit
def _rotated(head, cos, sin, channel, size: tl.constexpr, rotary: tl.constexpr):
    is_first, turns = channel < rotary // 2, channel < rotary
    own = tl.load(head + channel, mask=channel < size, other=0.0).to(tl.float32)
    other = tl.load(head + tl.where(is_first, channel + rotary // 2, channel - rotary // 2), mask=turns, other=0.0)
    other = tl.where(is_first, -1.0, 1.0) * other.to(tl.float32)
    return (_rounded(own * cos, head) + _rounded(other * sin, head)).to(head.dtype.element_ty)


@triton.jit
def rotate_and_store(
    query,
    key,
    value,
    cosines,
    sines,
    slots,
    new_query,
    keys,
    values,
    query_head,
    query_token,
    key_head,
    key_token,
    value_head,
    value_token,
    new_query_head,
    pool_head,
    heads: tl.constexpr,
    size: tl.constexpr,
    rotary: tl.constexpr,
    block: tl.constexpr,
):
    """A program takes one head of one token: first the heads of the queries, and then those of the keys and values."""
    token, head, channel = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, block)
    cos = tl.load(cosines + token * rotary + channel, mask=channel < rotary, other=1.0).to(tl.float32)
    sin = tl.load(sines + token * rotary + channel, mask=channel < rotary, other=0.0).to(tl.float32)
    used = channel < size
    if head < heads:
        turned = _rotated(query + head * query_head + token * query_token, cos, sin, channel, size, rotary)
        tl.store(new_query + head * new_query_head + token * size + channel, turned, mask=used)
    else:
        shared = head - heads
        place = shared * pool_head + tl.load(slots + token) * size + channel
        turned = _rotated(key + shared * key_head + token * key_token, cos, sin, channel, size, rotary)
        tl.store(keys + place, turned, mask=used)
        content = tl.load(value + shared * value_head + token * value_token + channel, mask=used, other=0.0)
        tl.store(values + place, content, mask=used)
