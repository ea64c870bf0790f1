"""The online softmax, for attention, the join and the merge alike."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ascend_attn.device.blocks import side

LOWEST = tl.constexpr(-3.4028234e38)  # finite, so that masked scores never meet an infinite peak


class Softmax(NamedTuple):
    peak: Any  # [rows], the highest score so far
    total: Any  # [rows], the sum of exp(score - peak)
    weighted: Any  # [rows, dim], the values under those weights


@triton.jit
def start(rows: tl.constexpr, dim: tl.constexpr, upstream: tl.constexpr) -> Softmax:
    peak = tl.full([rows], LOWEST, tl.float32)
    weighted = tl.zeros([rows, side(dim, upstream)], tl.float32)
    return Softmax(peak, tl.zeros([rows], tl.float32), weighted)


@triton.jit
def row_max(block: tl.tensor, upstream: tl.constexpr) -> tl.tensor:
    if upstream:  # noqa: SIM108
        peak = tl.max(block, 1)
    else:
        peak = tl.max(block, 1, propagate_nan=tl.PropagateNan.ALL)
    return peak


@triton.jit
def raise_peak(peak: tl.tensor, scores: tl.tuple, upstream: tl.constexpr) -> tl.tuple:
    """The peak after several tiles of scores, and the decay of all that came before them.

    Tiles are combined lane by lane first, since a reduction along a row is slow.
    """
    highest = scores[0]
    for i in tl.static_range(1, len(scores)):
        highest = tl.maximum(highest, scores[i], propagate_nan=tl.PropagateNan.ALL)
    return raised(peak, row_max(highest, upstream))


@triton.jit
def raised(peak: tl.tensor, highest: tl.tensor) -> tl.tuple:
    # Letting NaN through is one instruction on Ascend; ignoring it takes seven.
    higher = tl.maximum(peak, highest, propagate_nan=tl.PropagateNan.ALL)
    return higher, tl.exp(peak - higher)


@triton.jit
def weigh(scores: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return tl.exp(scores - peak[:, None])


@triton.jit
def add_keys(
    state: Softmax, peak: tl.tensor, decay: tl.tensor, total: tl.tensor, weighted: tl.tensor
) -> Softmax:
    """Take in some keys: the sum of their weights, and their values under those weights."""
    return Softmax(peak, state.total * decay + total, state.weighted * decay[:, None] + weighted)


@triton.jit
def add_result(state: Softmax, output: tl.tensor, lse: tl.tensor) -> Softmax:
    """Take in a finished result [rows, dim]."""
    peak, decay = raised(state.peak, lse)
    weight = tl.exp(lse - peak)
    return add_keys(state, peak, decay, weight, output * weight[:, None])


@triton.jit
def combine(outputs: tl.tensor, lse: tl.tensor) -> Softmax:
    """The state of one row after several finished results [results, dim]."""
    peak = tl.maximum(row_max(lse[None, :], False), LOWEST, propagate_nan=tl.PropagateNan.ALL)
    weights = tl.exp(lse - peak)
    weighted = tl.sum(outputs * weights[:, None], 0, keep_dims=True)
    return Softmax(peak, tl.sum(weights[None, :], 1), weighted)


@triton.jit
def normalise(peak: tl.tensor, total: tl.tensor) -> tl.tuple:
    """What the weighted values are divided by, and the log-sum-exp."""
    # A row that saw anything has a total of about 1 or more, from its peak.
    return tl.maximum(total, 1e-30, propagate_nan=tl.PropagateNan.ALL), peak + tl.log(total)


@triton.jit
def finish(state: Softmax) -> tl.tuple:
    """The output and its log-sum-exp: zero and -inf for a row that saw nothing."""
    divisor, lse = normalise(state.peak, state.total)
    return state.weighted / divisor[:, None], lse
