"""Joins attention results that cover different keys."""

import torch

from ascend_attn.arguments import FLOAT32, FLOATS, check_device, check_rank, check_tensor
from ascend_attn.chips import current_chip
from ascend_attn.device.merge import MergeConstants, merge_kernel
from ascend_attn.launch import launch
from ascend_attn.layers.geometry import Geometry
from ascend_attn.ops import operands
from ascend_attn.ops.gradients import tie_results
from ascend_attn.ops.operands import Result
from ascend_attn.runtime import upstream_triton
from ascend_attn.tiling.choice import budget_for, subject_of
from ascend_attn.tracing.operators import attention_results, operator


@operator(attention_results("out_a", "out_a"))
def merge_attn_states(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    return_softmax_lse: bool = False,
) -> Result:
    """Outputs are [tokens, heads, dim] and log-sum-exps [heads, tokens]. `out` may be an input.

    The result has the type of `out_a`, which may be a running total in float32.
    """
    check_rank("out_a", out_a, ("tokens", "heads", "dim"))
    tokens, heads, dim = out_a.shape
    Geometry(heads, heads, dim, 0, out_a.dtype)  # refuses what attention could not have produced
    check_device(out_a.device)
    inputs, dtypes = [], FLOATS if out_a.dtype == torch.float32 else (out_a.dtype,)
    for name, values, lse in (("a", out_a, lse_a), ("b", out_b, lse_b)):
        check_tensor(f"out_{name}", values, out_a.shape, dtypes, out_a.device)
        check_tensor(f"lse_{name}", lse, (heads, tokens), FLOAT32, out_a.device, dense_rows=False)
        inputs += [*operands.rows(values), lse, lse.stride(1), lse.stride(0)]
    out, merged_lse = operands.outputs(out, out_a, dim, return_softmax_lse)
    tie_results((out, merged_lse), out_a, lse_a, out_b, lse_b)
    if tokens:
        budget = budget_for(subject_of("merge", heads, dim), current_chip())
        const = MergeConstants(heads, dim, budget.result_rows(heads, dim), upstream_triton())
        output = (*operands.rows(out), merged_lse, tokens)
        launch(merge_kernel, budget.chip.vector_cores, *inputs, *output, const)
    return operands.result(out, merged_lse)
