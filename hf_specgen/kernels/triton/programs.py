# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as instructions, so its tensors and pointers have none.
"""The device code of tree attention: an online softmax over one split of the context, then a merge of the splits.

Scores are kept as powers of two. The heads that share keys are stacked with the queries, so keys are read once.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
NOTHING = tl.constexpr(-1e30)  # finite, so that a query that has seen no key yet gives no NaN


@triton.jit
def _absorb(state, query_vectors, keys, values, loaded, seen, scale, softcap, capped: tl.constexpr):
    """One block of keys. `seen` is None where every query sees all of it."""
    peak, total, mixed = state
    scores = tl.dot(query_vectors, tl.trans(tl.load(keys, mask=loaded, other=0.0)), input_precision="ieee") * scale
    if capped:
        scores = softcap * (2.0 * tl.sigmoid(2.0 * scores / softcap) - 1.0)
    scores *= LOG2_E
    if seen is not None:
        scores = tl.where(seen, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, axis=1))
    fade, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
    content = tl.load(values, mask=loaded, other=0.0)
    mixed = mixed * fade[:, None] + tl.dot(weights.to(content.dtype), content, input_precision="ieee")
    return higher, total * fade + tl.sum(weights, axis=1), mixed


@triton.jit(do_not_specialize=["words", "splits"])
def attend(
    query,
    key,
    value,
    entries,
    spans,
    result,
    partial,
    query_head,
    query_token,
    key_head,
    key_token,
    words,
    splits,
    scale,
    softcap,
    key_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    query_block: tl.constexpr,
    key_block: tl.constexpr,
    capped: tl.constexpr,
    is_split: tl.constexpr,
):
    """A program takes one sequence, one key head, one block of queries and one split of the context."""
    span, head = spans + 4 * (tl.program_id(0) // key_heads), (tl.program_id(0) % key_heads).to(tl.int64)
    queries, end = tl.load(span + 1), tl.load(span + 3)
    if tl.program_id(1) * query_block >= queries * group:  # only sequences with larger trees need this block
        return
    split = tl.program_id(2)
    stacked = tl.program_id(1) * query_block + tl.arange(0, query_block)
    real = stacked < queries * group
    token = (tl.load(span) + tl.minimum(stacked // group, queries - 1)).to(tl.int64)
    own_head = head * group + stacked % group
    channel, step = tl.arange(0, padded_size)[None, :], tl.arange(0, key_block)
    in_head = channel < size

    places = own_head * query_head + token * query_token
    query_vectors = tl.load(query + places[:, None] + channel, mask=in_head, other=0.0)
    entry = entries + token * (words + 2)
    first, stop = tl.load(entry), tl.load(entry + 1)
    block = head * key_head + step[:, None] * key_token + channel
    state = (
        tl.full((query_block,), NOTHING, tl.float32),
        tl.zeros((query_block,), tl.float32),
        tl.zeros((query_block, padded_size), tl.float32),
    )

    # Whole blocks that all queries attend to need no mask. They are divided evenly among the splits.
    earliest, latest = tl.min(first, axis=0), tl.max(first, axis=0)
    whole = tl.maximum(tl.min(stop, axis=0) - latest, 0) // key_block
    for index in range(split * whole // splits, (split + 1) * whole // splits):
        at = block + (latest + index * key_block).to(tl.int64) * key_token
        state = _absorb(state, query_vectors, key + at, value + at, in_head, None, scale, softcap, capped)

    if split == 0:
        # First the edge of a sliding window, before those blocks. Then the rest of the context and the tree.
        edge, rest = tl.cdiv(latest - earliest, key_block), latest + whole * key_block
        for index in range(edge + tl.cdiv(end - rest, key_block)):
            begin = tl.where(index < edge, earliest + index * key_block, rest + (index - edge) * key_block)
            slot, at = begin + step, block + begin.to(tl.int64) * key_token
            exists = slot < tl.where(index < edge, latest, end)
            node = slot[None, :] - stop[:, None]
            in_tree = (node >= 0) & (node < 32 * words)
            bit = tl.maximum(node, 0)
            bits = tl.load(entry[:, None] + 2 + bit // 32, mask=in_tree, other=0)
            in_context = (slot[None, :] >= first[:, None]) & (node < 0)
            seen = exists[None, :] & (in_context | ((bits >> (bit % 32)) & 1 != 0))
            state = _absorb(
                state, query_vectors, key + at, value + at, exists[:, None] & in_head, seen, scale, softcap, capped
            )

    peak, total, mixed = state
    total = tl.maximum(total, 1.0)  # 0 only where nothing was seen
    mixed /= total[:, None]
    answer = token * (key_heads * group) + own_head
    if is_split:
        record = partial + (answer * splits + split) * (size + 1)
        tl.store(record[:, None] + channel, mixed, mask=real[:, None] & in_head)
        tl.store(record + size, peak + tl.log2(total), mask=real)
    else:
        place = result + answer[:, None] * size + channel
        tl.store(place, mixed.to(result.dtype.element_ty), mask=real[:, None] & in_head)


@triton.jit(do_not_specialize=["splits"])
def merge(partial, result, splits, size: tl.constexpr, padded_size: tl.constexpr, most_splits: tl.constexpr):
    """A program joins the splits of one head of one query, each weighted by its part of the softmax."""
    answer = tl.program_id(0).to(tl.int64)
    split, channel = tl.arange(0, most_splits), tl.arange(0, padded_size)
    record = partial + (answer * splits + split) * (size + 1)
    logarithms = tl.load(record + size, mask=split < splits, other=float("-inf"))
    weights = tl.exp2(logarithms - tl.max(logarithms, axis=0))
    used = (split < splits)[:, None] & (channel < size)[None, :]
    parts = tl.load(record[:, None] + channel[None, :], mask=used, other=0.0)
    mixed = tl.sum(parts * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(result + answer * size + channel, mixed.to(result.dtype.element_ty), mask=channel < size)
