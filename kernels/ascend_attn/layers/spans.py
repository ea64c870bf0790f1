"""Spans of a sequence, such as its images, within which a token also sees the later ones.

They stand in one vector: for each request, where its spans begin in that vector; where the last
request's end; and then the first and the last position of each span.
"""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ascend_attn.mods import read

CAUSAL = False
_LEAST = 2048  # elements, so that vectors of all sizes select the same compiled variant


@triton.jit
def key_bounds(request: tl.tensor, query: tl.tensor, tensors: tl.tuple) -> tl.tuple:
    spans, last = tensors[0], query
    for at in range(read(spans, request), read(spans, request + 1), 2):
        last = tl.where(query >= read(spans, at), tl.maximum(last, read(spans, at + 1)), last)
    return 0, last


def new_vector(requests: int, spans: int, device: torch.device | str) -> torch.Tensor:
    """With room for so many, and none in it."""
    return torch.zeros(max(requests + 1 + 2 * spans, _LEAST), dtype=torch.int32, device=device)


def listed(spans: Sequence[Sequence[tuple[int, int]]]) -> list[int]:
    """The start of a vector, given the spans of each request."""
    begins = itertools.accumulate((2 * len(own) for own in spans), initial=len(spans) + 1)
    return [*begins, *(position for own in spans for span in own for position in span)]


def sample_tensors(lengths: list[tuple[int, int]], heads: int) -> list[torch.Tensor]:
    """Images of 256 tokens, with some text between them, among the queries of each request."""
    starts = (range(keys - queries, keys - 1, 300) for queries, keys in lengths)
    numbers = listed([[(first, first + 255) for first in own] for own in starts])
    vector = new_vector(len(lengths), len(numbers), "cpu")
    vector[: len(numbers)] = torch.tensor(numbers)
    return [vector]
