"""A speculation tree, in depth-first order: a draft sees the context and its ancestors.

The tensors are each request's length of context, and the last descendant of each draft.
"""

import torch
import triton
import triton.language as tl

from ascend_attn.mods import read

DRAFTS = tl.constexpr(7)


@triton.jit
def key_bounds(request: tl.tensor, query: tl.tensor, tensors: tl.tuple) -> tl.tuple:
    return 0, query, 0, read(tensors[0], request) - 1


@triton.jit
def mask_mod(
    request: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor, tensors: tl.tuple
) -> tl.tensor:
    context = read(tensors[0], request)
    last = key + (1 << 24)  # the last query that sees each key
    for draft in range(DRAFTS):
        last = tl.where(key == context + draft, context + read(tensors[1], draft), last)
    return query <= last


def sample_tensors(lengths: list[tuple[int, int]], heads: int) -> list[torch.Tensor]:
    contexts = [keys - min(queries, DRAFTS.value) for queries, keys in lengths]
    binary_tree = [6, 3, 2, 3, 6, 5, 6]
    return [torch.tensor(each, dtype=torch.int32) for each in (contexts, binary_tree)]
