"""PyTorch's attention is given the same problem as our kernels."""

import pytest

from ascend_attn.runtime import device_type
from ascend_attn_bench.benchmark.implementations.pytorch import sdpa
from ascend_attn_bench.benchmark.verify import verify
from ascend_attn_bench.workloads.batches import long_tailed, prefill, uniform
from ascend_attn_bench.workloads.catalog import Workload
from ascend_attn_bench.workloads.inputs import Inputs
from ascend_attn_bench.workloads.shapes import Deployment, Shape


def calls(batch, **options):
    layer = Shape(4, 2, 64, **options).on_rank(Deployment())
    inputs = Inputs(layer, batch, device_type())
    return inputs, sdpa(Workload("custom/test", layer, batch), inputs)


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("batch", [uniform(3, 300), prefill(150, 2)], ids=["decode", "prefill"])
def test_it_gives_the_references_result(batch, cached):
    inputs, (flash, _) = calls(batch, cached=cached)
    with flash.context():
        verify("attend", inputs, flash.run())


def test_it_is_left_out_of_what_it_cannot_compute():
    assert not calls(long_tailed(3, 300))[1] and not calls(uniform(3, 300, 4))[1]
    assert not calls(uniform(3, 300), softcap=30.0)[1]
