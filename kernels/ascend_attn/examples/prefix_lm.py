"""Prefix-LM: all tokens see the whole prefix. The tensor has its length for each request."""

import torch
import triton
import triton.language as tl

from ascend_attn.mods import read

CAUSAL = False


@triton.jit
def key_bounds(request: tl.tensor, query: tl.tensor, tensors: tl.tuple) -> tl.tuple:
    return 0, tl.maximum(query, read(tensors[0], request) - 1)


def sample_tensors(lengths: list[tuple[int, int]], heads: int) -> list[torch.Tensor]:
    return [torch.tensor([keys - queries // 2 for queries, keys in lengths], dtype=torch.int32)]
