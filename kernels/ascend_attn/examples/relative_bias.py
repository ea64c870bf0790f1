"""A learned bias [heads, distances]. Keys that are farther away take that of the last distance."""

import torch
import triton
import triton.language as tl

from ascend_attn.mods import read


@triton.jit
def score_mod(
    score: tl.tensor, request: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor,
    tensors: tl.tuple,
) -> tl.tensor:  # fmt: skip
    return score + read(tensors[0], head, query - key)


def sample_tensors(lengths: list[tuple[int, int]], heads: int) -> list[torch.Tensor]:
    return [torch.randn(heads, 32, generator=torch.Generator().manual_seed(0))]
