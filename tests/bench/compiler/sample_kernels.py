"""Small kernels for the gate and the estimate: sound ones, and one with each fault."""

from typing import NamedTuple

import torch

from ascend_attn.device.blocks import copy_aligned
from ascend_attn.launch import Launch

# isort: split
import triton
import triton.language as tl


class Cache(NamedTuple):
    k: torch.Tensor
    v: torch.Tensor
    stride: int


@triton.jit
def _step(q, cache, table, j, state, N: tl.constexpr, D: tl.constexpr, FAULT: tl.constexpr):
    top, total, acc = state
    n = tl.arange(0, N)
    if FAULT == "gather":
        rows = tl.load(table + (j * N + n) // 16).to(tl.int64) * 16 + n % 16
    else:
        rows = tl.load(table + j).to(tl.int64) * N + n
    offsets = rows[:, None] * cache.stride + tl.arange(0, D)[None, :]
    scores = tl.dot(q, tl.trans(tl.load(cache.k + offsets)))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
    v = tl.load(cache.v + offsets)
    if FAULT == "branch":
        if tl.load(table + j) > 0:
            acc = acc * decay[:, None] + tl.dot(weights.to(v.dtype), v)
    else:
        acc = acc * decay[:, None] + tl.dot(weights.to(v.dtype), v)
    return new_top, total * decay + tl.sum(weights, 1), acc


@triton.jit(do_not_specialize=["items", "width"])
def _attend(
    q, cache, out, table, pages, items, width,
    M: tl.constexpr, N: tl.constexpr, D: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        tile = item * M * D + tl.arange(0, M)[:, None] * D + tl.arange(0, D)[None, :]
        queries = tl.load(q + tile)
        top = tl.full([M], -1e30, tl.float32)
        state = top, tl.zeros([M], tl.float32), tl.zeros([M, D], tl.float32)
        row = table + item * width
        if FAULT == "while":
            j = 0
            while tl.load(row + j) >= 0:
                state = _step(queries, cache, row, j, state, N, D, FAULT)
                j += 1
        else:
            for j in range(tl.load(pages + item)):
                state = _step(queries, cache, row, j, state, N, D, FAULT)
        if FAULT == "second loop":
            for j in range(tl.load(pages + item)):
                state = _step(queries, cache, row, j, state, N, D, "branch")
        tl.store(out + tile, (state[2] / state[1][:, None]).to(out.dtype.element_ty))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def attention(pages=(8,), rows=16, keys=128, dim=128, fault="", programs=1, table=None, **options):
    """One tile of queries for each entry of `pages`, over that many pages of its own."""
    items, width = len(pages), max(pages) + 1
    counts = torch.tensor(pages, dtype=torch.int32)
    if table is None:
        table = torch.arange(items * width, dtype=torch.int32).view(items, width)
    table = table.masked_fill(torch.arange(width) >= counts[:, None], -1)
    cache = Cache(meta(items * width, keys, dim), meta(items * width, keys, dim), dim)
    tensors = meta(items, rows, dim), cache, meta(items, rows, dim), table, counts
    return Launch(_attend, (programs,), (*tensors, items, width, rows, keys, dim, fault), options)


@triton.jit(do_not_specialize=["row_count"])
def _sum_rows(source, target, row_count, D: tl.constexpr, ALIGNED: tl.constexpr):
    total = tl.zeros([D], tl.float32)
    for row in range(row_count):
        total += tl.load(source + row * D + tl.arange(0, D))
    tl.store(target + tl.arange(0, D), copy_aligned(total, row_count) if ALIGNED else total)


def sum_rows(dim=1024, aligned=False):
    """Unless `aligned`, the source of the store is the loop-carried buffer."""
    source, target = meta(4, dim, dtype=torch.float32), meta(dim, dtype=torch.float32)
    return Launch(_sum_rows, (1,), (source, target, 4, dim, aligned), {})


@triton.jit(do_not_specialize=["tokens"])
def _copy(source, target, slots, tokens, D: tl.constexpr, HOW: tl.constexpr):
    d = tl.arange(0, D)
    if HOW == "rows by slot vector":
        t = tl.program_id(0) * 16 + tl.arange(0, 16)
        rows = tl.load(source + t[:, None] * D + d[None, :])
        tl.store(target + tl.load(slots + t)[:, None] * D + d[None, :], rows)
    else:
        for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
            slot = tl.load(slots + token)
            row = tl.load(source + token * D + d)
            if HOW == "rows":
                tl.store(target + slot * D + d, row)
            elif HOW == "scatter":
                tl.store(target + tl.load(slots + d), row)
            elif HOW == "strided":
                tl.store(target + slot + d * tokens, row)
            elif HOW == "int64 compare":
                tl.store(target + slot * D + d, tl.where(tl.load(slots + d) < slot, row, 0.0))
            elif HOW == "scalars":
                tl.store(slots + token, slot + 1)


def copy(how="rows", tokens=1024, dim=1024, programs=1):
    tensors = meta(tokens, dim), meta(tokens, dim), torch.arange(max(tokens, dim))
    return Launch(_copy, (programs,), (*tensors, tokens, dim, how), {})
