"""Inference works on tensors that require a gradient, and asking for one is an error."""

import pytest
import torch
from torch.autograd import forward_ad

from ascend_attn import merge_attn_states, reshape_and_cache
from ascend_attn.samples import MergeSample, Sample
from tests.kernels.support import DEVICE, FP32, latent, layer_options, small

BATCH = [(1, 20), (3, 9)]


def forward_only():
    return pytest.raises(RuntimeError, match="ascend-attn is forward only")


@pytest.mark.parametrize("geometry", [small(), latent(), small(page_size=0)])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_attention(geometry, name):
    sample = Sample(geometry, BATCH)
    leaf = getattr(sample, name).detach().requires_grad_()
    setattr(sample, name, leaf)
    out, lse = sample.run(return_softmax_lse=True)
    assert sample.mismatch(out, lse) is None
    for result in out, lse:
        with forward_only():
            torch.autograd.grad(result.sum() + leaf.sum(), leaf)


@pytest.mark.parametrize("name", ["sinks", "alibi_slopes", "k_descale", "v_descale"])
def test_learned_options_and_a_given_output(name):
    geometry = small(kv_dtype=torch.int8)
    sample = Sample(geometry, BATCH, **layer_options(geometry, alibi=True, sinks=1.0))
    sample.arguments[name].requires_grad_()
    out = torch.empty_like(sample.q)
    assert sample.run(out=out) is out
    with forward_only():
        out.sum().backward()


def test_merging():
    first, *rest = MergeSample(3, 2, 16, FP32).tensors
    with forward_only():
        merge_attn_states(first.requires_grad_(), *rest).sum().backward()


def test_values_that_reach_attention_through_the_cache():
    sample = Sample(small(), BATCH)
    sample.k, sample.v = torch.stack([sample.k, sample.v])  # views that autograd cannot change
    key, value = torch.randn(2, 1, 2, 16, device=DEVICE)
    value, slots = value.clone().requires_grad_(), torch.tensor([0], device=DEVICE)
    with torch.no_grad():
        reshape_and_cache(key, value, sample.k, sample.v, slots)
    assert not sample.run().requires_grad
    reshape_and_cache(key, value, sample.k, sample.v, slots)
    with forward_only():
        torch.autograd.grad(sample.run().sum() + value.sum(), value)


def test_forward_mode():
    sample = Sample(small(), BATCH)
    with forward_ad.dual_level(), forward_only():
        sample.q = forward_ad.make_dual(sample.q, torch.ones_like(sample.q))
        sample.run()


def test_without_autograd_the_result_is_a_plain_tensor():
    sample = Sample(small(), BATCH)
    sample.q = sample.q.detach().requires_grad_()
    with torch.no_grad():
        assert not sample.run().requires_grad
