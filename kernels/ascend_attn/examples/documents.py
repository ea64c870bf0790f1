"""Packed documents: a token sees its own alone. The tensor has each request's starts."""

import torch
import triton
import triton.language as tl

from ascend_attn.mods import read

DOCUMENTS = tl.constexpr(8)  # in a request, at most


@triton.jit
def key_bounds(request: tl.tensor, query: tl.tensor, tensors: tl.tuple) -> tl.tuple:
    first = query * 0
    for document in range(DOCUMENTS):
        start = read(tensors[0], request, document)
        first = tl.where(query >= start, tl.maximum(first, start), first)
    return first, query


def sample_tensors(lengths: list[tuple[int, int]], heads: int) -> list[torch.Tensor]:
    keys = torch.tensor([keys for _, keys in lengths])
    return [(keys[:, None] * torch.arange(DOCUMENTS.value) // DOCUMENTS.value).int()]
