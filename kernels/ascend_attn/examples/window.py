"""A sliding window, to compare with `window_size`. Its bounds alone would do as well."""

import triton
import triton.language as tl

WINDOW = tl.constexpr(4096)


@triton.jit
def key_bounds(request: tl.tensor, query: tl.tensor, tensors: tl.tuple) -> tl.tuple:
    first = query - WINDOW + 1
    return first, query, first, query


@triton.jit
def mask_mod(
    request: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor, tensors: tl.tuple
) -> tl.tensor:
    return key > query - WINDOW
