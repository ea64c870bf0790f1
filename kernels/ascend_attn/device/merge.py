"""The kernel behind `merge_attn_states`."""

from typing import NamedTuple

import triton
import triton.language as tl

from ascend_attn.device import softmax
from ascend_attn.device.blocks import lanes
from ascend_attn.device.softmax import Softmax
from ascend_attn.device.tensors import Output, Rows, row_at, store_output
from ascend_attn.launch import profiled_as


class MergeConstants(NamedTuple):
    q_heads: int
    v_head_dim: int
    heads: int  # taken at once
    upstream: bool


@triton.jit(
    repr=profiled_as("merge"),
    do_not_specialize=(
        "a", "a_token", "a_head", "a_lse", "a_lse_token", "a_lse_head",
        "b", "b_token", "b_head", "b_lse", "b_lse_token", "b_lse_head",
        "out", "out_token", "out_head", "lse", "tokens",
    )
)  # fmt: skip
def merge_kernel(
    a: tl.tensor, a_token: int, a_head: int, a_lse: tl.tensor, a_lse_token: int, a_lse_head: int,
    b: tl.tensor, b_token: int, b_head: int, b_lse: tl.tensor, b_lse_token: int, b_lse_head: int,
    out: tl.tensor, out_token: int, out_head: int, lse: tl.tensor, tokens: int,
    const: tl.constexpr,
) -> None:  # fmt: skip
    output = Output(Rows(out, out_token, out_head), lse, tokens)
    one = (Rows(a, a_token, a_head), Rows(a_lse, a_lse_token, a_lse_head))
    other = (Rows(b, b_token, b_head), Rows(b_lse, b_lse_token, b_lse_head))
    blocks: tl.constexpr = const.q_heads // const.heads
    for job in range(tl.program_id(0), tokens * blocks, tl.num_programs(0)):
        token = job // blocks
        head = job % blocks * const.heads + lanes(const.heads, const.upstream)
        state = softmax.start(head.shape[0], const.v_head_dim, const.upstream)
        state = _add(state, one, token, head, const)
        values, merged_lse = softmax.finish(_add(state, other, token, head, const))
        store_output(output, token, head, values, merged_lse, None, const)


@triton.jit
def _add(
    state: Softmax, result: tl.tuple, token: tl.tensor, head: tl.tensor, const: tl.constexpr
) -> Softmax:
    columns = lanes(const.v_head_dim, const.upstream)[None, :]
    values = tl.load(row_at(result[0], token, head)[:, None] + columns).to(tl.float32)
    lse = tl.load(row_at(result[1], token, head))
    # Other libraries mark a row without keys by either infinity, and may leave NaN in it.
    size = tl.abs(lse)
    values = tl.where(size[:, None] == float("inf"), 0.0, values)
    return softmax.add_result(state, values, tl.where(size == float("inf"), float("-inf"), lse))
