"""A softcap, to compare with `softcap`."""

import triton
import triton.language as tl

CAP = tl.constexpr(50.0)


@triton.jit
def score_mod(
    score: tl.tensor, request: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor,
    tensors: tl.tuple,
) -> tl.tensor:  # fmt: skip
    return -2.0 * CAP / (tl.exp(score * (2.0 / CAP)) + 1.0) + CAP
