"""Upstream Triton needs blocks whose sides are powers of two, so on a GPU the kernels pad them."""

import pytest
import torch

from ascend_attn import Geometry
from ascend_attn.ops import cache, merge
from ascend_attn.planning import constants
from ascend_attn.samples import MergeSample, Request, Sample, WriteSample
from ascend_attn.tiling import automatic, choice
from tests.kernels.support import BF16, assert_right, layer_options

SHARING = [Request(1 + row % 2, 200 + row, prefix=(0,) * 12) for row in range(6)]


def forget_constants():
    cache._constants.cache_clear()
    constants.make_constants.cache_clear()


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    for module in cache, merge, constants, choice, automatic:
        monkeypatch.setattr(module, "upstream_triton", lambda: True)
    forget_constants()
    yield
    forget_constants()


@pytest.mark.parametrize(
    ("geometry", "options"),
    [
        (Geometry(6, 2, 80, 16, BF16, v_head_dim=48), {"alibi": True, "sinks": 1.0}),
        (Geometry(6, 2, 96, 16, BF16, torch.int8), {"scales": "channel"}),
        (Geometry(5, 1, 96, 16, BF16, latent=True, rope_dim=48), {}),
        (Geometry(6, 2, 80, 0, BF16, v_head_dim=48), {}),
    ],
)
def test_attention(geometry, options):
    sample = Sample(geometry, [*SHARING, (130, 150), (1, 0)], **layer_options(geometry, **options))
    assert sample.plan().constants.upstream
    assert_right(sample)


def test_cache_write():
    sample = WriteSample(Geometry(3, 3, 80, 16, BF16))
    sample.run()
    assert sample.mismatch() is None


def test_merge():
    sample = MergeSample(5, 6, 80, BF16)
    assert sample.mismatch(*sample.run(return_softmax_lse=True)) is None
