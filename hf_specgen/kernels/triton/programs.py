# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as instructions, so its tensors and pointers have none.
"""The device code of tree attention: online softmax over a share of the context, then a merge of the shares.

Scores are kept as powers of two. The heads that share keys are stacked with the queries, so keys are read once.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
NOTHING = tl.constexpr(-1e30)  # finite, so that a query that has seen no key yet gives no NaN


@triton.jit
def _absorb(state, questions, keys, values, loaded, seen, scale, softcap, capped: tl.constexpr):
    """One block of keys. `seen` is None where every query sees all of it."""
    peak, total, mixed = state
    scores = tl.dot(questions, tl.trans(tl.load(keys, mask=loaded, other=0.0)), input_precision="ieee") * scale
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


@triton.jit(do_not_specialize=["queries", "columns", "words", "shares"])
def attend(
    query,
    key,
    value,
    layout,
    result,
    partial,
    query_row,
    query_head,
    query_token,
    key_row,
    key_head,
    key_token,
    queries,
    columns,
    words,
    shares,
    scale,
    softcap,
    key_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    query_block: tl.constexpr,
    key_block: tl.constexpr,
    capped: tl.constexpr,
    shared: tl.constexpr,
):
    """A program takes one row, one key head, one block of queries and one share of the context."""
    row, head = (tl.program_id(0) // key_heads).to(tl.int64), (tl.program_id(0) % key_heads).to(tl.int64)
    share = tl.program_id(2)
    stacked = tl.program_id(1) * query_block + tl.arange(0, query_block)
    real = stacked < queries * group
    token, own_head = tl.minimum(stacked // group, queries - 1), head * group + stacked % group
    channel, step = tl.arange(0, padded_size)[None, :], tl.arange(0, key_block)
    in_head = channel < size

    places = row * query_row + own_head * query_head + token * query_token
    questions = tl.load(query + places[:, None] + channel, mask=in_head, other=0.0)
    entry = layout + (row * queries + token) * (words + 2)
    first, start = tl.load(entry), tl.max(tl.load(entry + 1), axis=0)
    block = row * key_row + head * key_head + step[:, None] * key_token + channel
    state = (
        tl.full((query_block,), NOTHING, tl.float32),
        tl.zeros((query_block,), tl.float32),
        tl.zeros((query_block, padded_size), tl.float32),
    )

    # Whole blocks that all queries see need no mask. They are dealt out evenly.
    earliest, latest = tl.min(first, axis=0), tl.max(first, axis=0)
    whole = (start - latest) // key_block
    for index in range(share * whole // shares, (share + 1) * whole // shares):
        at = block + (latest + index * key_block) * key_token
        state = _absorb(state, questions, key + at, value + at, in_head, None, scale, softcap, capped)

    if share == 0:
        for begin in range(earliest, latest, key_block):  # the edge of a sliding window
            column, at = begin + step, block + begin * key_token
            loaded = (column < latest)[:, None] & in_head
            seen = (column[None, :] >= first[:, None]) & (column < latest)[None, :]
            state = _absorb(state, questions, key + at, value + at, loaded, seen, scale, softcap, capped)
        end = tl.minimum(start + 32 * words, columns)
        for begin in range(latest + whole * key_block, end, key_block):  # the rest of the context, and the tree
            column, at = begin + step, block + begin * key_token
            node, in_tree = tl.maximum(column - start, 0)[None, :], ((column >= start) & (column < end))[None, :]
            bits = tl.load(entry[:, None] + 2 + node // 32, mask=in_tree, other=0)
            loaded = (column < end)[:, None] & in_head
            seen = (column < start)[None, :] | ((bits >> (node % 32)) & 1 != 0)
            state = _absorb(state, questions, key + at, value + at, loaded, seen, scale, softcap, capped)

    peak, total, mixed = state
    total = tl.maximum(total, 1.0)  # 0 only where nothing was seen
    mixed /= total[:, None]
    answer = (row * queries + token) * (key_heads * group) + own_head
    if shared:
        record = partial + (answer * shares + share) * (size + 1)
        tl.store(record[:, None] + channel, mixed, mask=real[:, None] & in_head)
        tl.store(record + size, peak + tl.log2(total), mask=real)
    else:
        place = result + answer[:, None] * size + channel
        tl.store(place, mixed.to(result.dtype.element_ty), mask=real[:, None] & in_head)


@triton.jit(do_not_specialize=["shares"])
def merge(partial, result, shares, size: tl.constexpr, padded_size: tl.constexpr, most_shares: tl.constexpr):
    """A program joins the shares of one head of one query, each weighted by its part of the softmax."""
    answer = tl.program_id(0).to(tl.int64)
    share, channel = tl.arange(0, most_shares), tl.arange(0, padded_size)
    record = partial + (answer * shares + share) * (size + 1)
    logarithms = tl.load(record + size, mask=share < shares, other=float("-inf"))
    weights = tl.exp2(logarithms - tl.max(logarithms, axis=0))
    used = (share < shares)[:, None] & (channel < size)[None, :]
    parts = tl.load(record[:, None] + channel[None, :], mask=used, other=0.0)
    mixed = tl.sum(parts * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(result + answer * size + channel, mixed.to(result.dtype.element_ty), mask=channel < size)
