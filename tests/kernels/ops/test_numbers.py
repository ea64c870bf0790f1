"""Numbers count for their value, whatever their type or size."""

import numpy as np
import pytest
import torch

from ascend_attn import Geometry, Plan
from ascend_attn.samples import Sample, WriteSample
from tests.kernels.support import BF16, DEVICE, FP16, FP32, assert_right, layer_options, small

BATCH = [(1, 70), (3, 40), (130, 150)]


@pytest.mark.parametrize("softcap", [50.0, 65.0, 1e3, 1e6, 1e30, torch.finfo(FP32).max])
@pytest.mark.parametrize("q_gain", [1, 20])
def test_any_softcap_is_exact(softcap, q_gain):
    assert_right(Sample(small(), BATCH, softcap=softcap, q_gain=q_gain))


def test_numpy_numbers_give_the_same_bits_as_plain_ones():
    sample = Sample(small(kv_dtype=torch.int8), BATCH)
    plain = {"attention_chunk": 23, "softmax_scale": 0.25, "softcap": 5.0, "k_descale": 0.03125}
    numpy = {name: np.float32(v) for name, v in plain.items()} | {"attention_chunk": np.int64(23)}
    first = sample.run(**numpy, window_size=np.array([9, 0]), causal=np.True_)
    assert torch.equal(first, sample.run(**plain, window_size=(9, 0)))


def test_a_plan_of_numpy_sizes():
    geometry = Geometry(*np.array([4, 2, 16, 16]), FP32, batch_invariant=np.False_)
    assert repr(geometry) == repr(small())
    sample = Sample(geometry, BATCH)
    plan = Plan(geometry, max_rows=np.int32(3), max_tokens=np.int64(200), device=DEVICE)
    batch = (sample.arguments[name] for name in ("cu_seqlens_q", "seqused_k", "block_table"))
    plan.refresh(*batch, np.int64(len(sample.q)))
    assert_right(sample, plan)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("scales", ["tensor", "head", "channel"])
def test_slopes_sinks_and_scales_may_have_a_models_own_type(dtype, scales):
    geometry = small(kv_dtype=torch.int8)
    options = layer_options(geometry, alibi=True, sinks=2.0, scales=scales)
    options = {name: each.to(dtype) for name, each in options.items()}
    assert_right(Sample(geometry, BATCH, **options))
    write = WriteSample(geometry, **{n: v for n, v in options.items() if "descale" in n})
    write.run()
    assert write.mismatch() is None
