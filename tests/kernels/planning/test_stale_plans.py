"""A call with a plan is the call that was planned, or it is refused before any launch."""

import pytest
import torch

from ascend_attn import plan_attention
from ascend_attn.pieces import pieces
from ascend_attn.samples import Request, Sample
from tests.kernels.ops.test_bad_input import refused
from tests.kernels.support import assert_right, latent, small

SHARING = [Request(1, 8 * 16 + 5, (0,) * 8)] * 8
PAGED = ("cu_seqlens_q", "seqused_k", "block_table")
READ = [
    *((small(), name) for name in PAGED),
    *((latent(), name) for name in PAGED),
    *((small(page_size=0), name) for name in ("cu_seqlens_q", "cu_seqlens_k")),
]


def shares(plan):
    return any(len(piece.tokens) > 1 for piece in pieces(plan))


@pytest.mark.parametrize(("geometry", "name"), READ)
def test_another_tensor_is_refused_and_a_view_of_the_same_one_is_not(geometry, name):
    sample = Sample(geometry, SHARING)
    plan, planned = sample.plan(), sample.arguments[name]
    with refused(f"{name} is not the tensor that the plan was last refreshed with"):
        sample.run(plan=plan, **{name: planned.flip(0)})
    assert sample.mismatch(sample.run(plan=plan, **{name: planned[:]})) is None


@pytest.mark.parametrize(("geometry", "name"), READ)
def test_a_write_since_the_refresh_is_refused_until_the_next(geometry, name):
    sample = Sample(geometry, SHARING)
    plan = sample.plan()
    sample.arguments[name][-1] += 0
    with refused(f"{name} was written after the plan's last refresh"):
        sample.run(plan=plan)
    assert_right(sample, sample.refresh(plan))


def test_other_row_counts_are_refused():
    sample = Sample(small(), SHARING)
    offsets, lengths, table = (sample.arguments[name] for name in PAGED)
    plan = sample.plan()
    with refused("for 8 rows, but seqused_k has 7"):
        sample.run(plan=plan, seqused_k=lengths[:7])
    with refused("for 8 rows, but cu_seqlens_q has 7"):
        sample.run(plan=plan, cu_seqlens_q=offsets[:8])
    plan.refresh(offsets, lengths[:7], table, 8)
    with refused("for 7 rows, but seqused_k has 8"):
        sample.run(plan=plan)


def test_tensors_made_in_inference_mode_are_told_apart_too():
    with torch.inference_mode():
        sample = Sample(small(), SHARING)
        plan = sample.plan()
        assert_right(sample, plan)
        with refused("seqused_k is not the tensor"):
            sample.run(plan=plan, seqused_k=sample.arguments["seqused_k"] - 1)


def test_a_refresh_that_shares_nothing_serves_any_table():
    sample, apart = Sample(small(), SHARING), Sample(small(), [(1, 8 * 16 + 5)] * 8)
    batch = {name: sample.arguments[name] for name in PAGED}
    plan = plan_attention(*sample.tensors, **batch)
    assert shares(plan)
    assert not shares(plan_attention(*sample.tensors, **batch, plan=plan, share_prefixes=False))
    apart.arguments |= {name: batch[name] for name in PAGED[:2]}
    assert_right(apart, plan)
    assert shares(plan_attention(*sample.tensors, **batch, plan=plan))


def test_a_plan_made_without_sharing_stays_so():
    sample = Sample(small(), SHARING)
    batch = {name: sample.arguments[name] for name in PAGED}
    plan = plan_attention(*sample.tensors, **batch, share_prefixes=False)
    assert not shares(plan_attention(*sample.tensors, **batch, plan=plan))
    with refused("made with share_prefixes=False"):
        plan_attention(*sample.tensors, **batch, plan=plan, share_prefixes=True)
