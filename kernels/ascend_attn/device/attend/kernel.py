"""The attention kernel: one persistent program per core walks its portions of the plan."""

import triton
import triton.language as tl

from ascend_attn.device.attend.automatic import attend_portion
from ascend_attn.device.attend.call import Call, Keys, Scoring
from ascend_attn.device.attend.pipelined.cube import run_cube
from ascend_attn.device.attend.pipelined.diagonal import Diagonal
from ascend_attn.device.attend.pipelined.ring import Ring
from ascend_attn.device.attend.pipelined.vectors import run_vector
from ascend_attn.device.plan.records import Buffers, queue_at
from ascend_attn.device.tensors import Cache, Descale, Output, Rows, Strides
from ascend_attn.device.units import al
from ascend_attn.launch import profiled_as


# Triton specialises on whatever a tuple holds, so all that may vary between calls stands outside.
@triton.jit(
    repr=profiled_as("attend"),
    do_not_specialize=(
        "q", "q_token", "q_head", "q_rope", "q_rope_token", "q_rope_head",
        "out", "out_token", "out_head", "lse", "tokens",
        "k", "v", "k_rope", "table", "table_stride", "last_page", "capacity",
    )
)  # fmt: skip
def attend_kernel(
    q: tl.tensor, q_token: int, q_head: int,
    q_rope: tl.tensor, q_rope_token: int, q_rope_head: int,
    out: tl.tensor, out_token: int, out_head: int, lse: tl.tensor, tokens: int,
    k: tl.tensor, k_strides: Strides, k_descale: Descale,
    v: tl.tensor, v_strides: Strides, v_descale: Descale,
    k_rope: tl.tensor, k_rope_strides: Strides,
    table: tl.tensor, table_stride: int, last_page: int,
    scoring: Scoring,
    plan: Buffers, capacity: int, ring: Ring, diagonal: Diagonal, const: tl.constexpr,
) -> None:  # fmt: skip
    keys = Keys(
        Cache(k, k_strides, k_descale),
        Cache(v, v_strides, v_descale),
        Cache(k_rope, k_rope_strides, None),  # type: ignore[arg-type]
        table,
        table_stride,
        last_page,
    )
    queries = Rows(q, q_token, q_head)
    rotary = Rows(q_rope, q_rope_token, q_rope_head)
    output = Output(Rows(out, out_token, out_head), lse, tokens)
    call = Call(queries, rotary, keys, output, scoring, plan, ring, diagonal)
    if const.pipelined:
        with al.scope(core_mode="cube"):
            for shape in tl.static_range(len(const.tiles) - 1, -1, -1):
                run_cube(call, queue_at(plan.queues, capacity, shape), shape, const)
        with al.scope(core_mode="vector"):
            for shape in tl.static_range(len(const.tiles) - 1, -1, -1):
                run_vector(call, queue_at(plan.queues, capacity, shape), shape, const)
    else:
        for shape in tl.static_range(len(const.tiles)):
            attend_portion(call, queue_at(plan.queues, capacity, shape), shape, const)
