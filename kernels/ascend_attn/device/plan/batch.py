"""Reads rows of the batch, with every value forced into range."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ascend_attn.device.blocks import clamp, load_run
from ascend_attn.layers.shard import held_keys

BLOCK = tl.constexpr(256)  # rows that are read as one vector


class Batch(NamedTuple):
    cu_seqlens_q: Any
    lengths: Any  # seqused_k, or cu_seqlens_k where keys are not paged
    tokens: Any
    max_keys: Any
    rows: Any


class Sequence(NamedTuple):
    token: Any
    tokens: Any  # 0 for a row that is not live
    position: Any  # of its first query
    keys: Any  # that this rank holds
    source: Any  # as in a Task
    row: Any


@triton.jit
def load_sequence(
    batch: Batch, row: tl.tensor, const: tl.constexpr, count: tl.constexpr = 1
) -> Sequence:
    """One row, or vectors over `count` rows from that one on."""
    token = clamp(_load(batch.cu_seqlens_q, row, batch.rows, count), 0, batch.tokens)
    end = clamp(_load(batch.cu_seqlens_q + 1, row, batch.rows, count), token, batch.tokens)
    keys = _load(batch.lengths, row, batch.rows, count)
    source = row
    if not const.paged:
        source = clamp(keys, 0, 1 << 30)
        keys = tl.maximum(_load(batch.lengths + 1, row, batch.rows, count), 0) - source
    length = clamp(keys, 0, batch.max_keys)
    keys = held_keys(length, const)
    tokens = (end - token) * tl.minimum(keys, 1)
    return Sequence(token, tokens, length - tokens, keys, source, row)


@triton.jit
def _load(vector: tl.tensor, row: tl.tensor, rows: tl.tensor, count: tl.constexpr) -> tl.tensor:
    return tl.load(vector + row) if count == 1 else load_run(vector, row, rows, count)
