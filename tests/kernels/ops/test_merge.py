"""merge_attn_states joins two partial results."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ascend_attn import merge_attn_states, reference
from ascend_attn.samples import MergeSample, Sample
from tests.kernels import strategies
from tests.kernels.support import DEVICE, FP32, small


@given(
    st.integers(0, 70),
    st.sampled_from([1, 3, 8, 40]),
    st.sampled_from([16, 80, 128, 512]),
    strategies.dtypes,
    st.sampled_from([3.0, 3000.0]),
    st.booleans(),
)
def test_it_equals_the_reference(tokens, heads, dim, dtype, lse_gain, running_total):
    sample = MergeSample(tokens, heads, dim, dtype, lse_gain=lse_gain, running_total=running_total)
    out = torch.full_like(sample.tensors[0], torch.nan)
    _, lse = sample.run(out=out, return_softmax_lse=True)
    assert sample.mismatch(out, lse) is None


def test_parts_may_be_strided():
    sample = MergeSample(9, 4, 16, FP32)
    out_a, lse_a, out_b, lse_b = sample.tensors
    by_head, by_token = out_a.transpose(0, 1).contiguous().transpose(0, 1), lse_b.T.contiguous().T
    assert sample.mismatch(merge_attn_states(by_head, lse_a, out_b, by_token)) is None


def test_attending_to_two_halves_and_merging_gives_the_whole():
    sample = Sample(small(causal=False), [(5, 100)])
    table, lengths = sample.arguments["block_table"], sample.arguments["seqused_k"]
    head = sample.run(seqused_k=lengths - 52, return_softmax_lse=True)
    tail = sample.run(seqused_k=lengths - 48, block_table=table[:, 3:], return_softmax_lse=True)
    assert sample.mismatch(*merge_attn_states(*head, *tail, return_softmax_lse=True)) is None


@pytest.mark.parametrize("merge", [merge_attn_states, reference.merge_attn_states])
@pytest.mark.parametrize("mark", [torch.inf, -torch.inf])
def test_either_infinity_marks_a_part_that_saw_no_key(merge, mark):
    out, lse = torch.randn(3, 2, 16, device=DEVICE), torch.randn(2, 3, device=DEVICE)
    empty = torch.full_like(out, torch.nan), torch.full_like(lse, mark)
    torch.testing.assert_close(merge(*empty, out, lse, return_softmax_lse=True), (out, lse))
    nothing, minus_infinity = merge(*empty, *empty, return_softmax_lse=True)
    assert not nothing.any() and minus_infinity.isneginf().all()
