"""What the kernel tests share."""

import os
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from ascend_attn import Geometry
from ascend_attn.chips import current_chip
from ascend_attn.launch import intercept
from ascend_attn.runtime import device_type
from ascend_attn.samples import TOLERANCE, Layer, mismatch
from ascend_attn.samples.tensors import poison

DEVICE = device_type()
interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="looks inside the interpreter")
BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
QUANTIZED = [torch.int8, FP8] if DEVICE != "npu" or current_chip().fp8 else [torch.int8]


def small(q_heads=4, kv_heads=2, head_dim=16, page_size=16, dtype=FP32, **rest):
    """A geometry that is quick to interpret. float32 shows errors that bfloat16 would hide."""
    return Geometry(q_heads, kv_heads, head_dim, page_size, dtype, **rest)


def latent(q_heads=4, head_dim=32, rope_dim=16, **rest):
    return small(q_heads, 1, head_dim, latent=True, rope_dim=rope_dim, **rest)


def layer_options(geometry, *, sinks=None, scales="channel", **fields):
    """Made-up keyword arguments for a call. `sinks` is the mean of their logits."""
    layer = Layer(geometry, sinks=sinks is not None, scales=(scales, scales), **fields)
    return layer.options(mean_sink=sinks)


def chip_for(geometry):
    """Without an NPU, FP8 is tested on the one chip that has it."""
    return patch.dict(os.environ, {"ASCEND_ATTN_CHIP": "A5"} if geometry.kv_dtype == FP8 else {})


def chip_with(cores, geometry):
    with chip_for(geometry):
        return replace(current_chip(), cores=cores)


def attend(sample, plan=None, *, cores=3, **settings):
    """Output and log-sum-exp on the CPU. The output starts as NaN, so every row must be written."""
    plan = plan or sample.plan(chip=chip_with(cores, sample.geometry), **settings)
    shape = (*sample.q.shape[:2], sample.geometry.v_head_dim)
    out = poison(*shape, dtype=sample.q.dtype).to(DEVICE)
    result, lse = sample.run(plan=plan, out=out, return_softmax_lse=True)
    assert result is out
    return out.cpu(), lse.cpu()


def assert_right(sample, plan=None, **settings):
    wrong = sample.mismatch(*attend(sample, plan, **settings))
    assert wrong is None, wrong


def by_request(sample, result):
    """{name: (out, lse)} for the live requests, both with tokens first."""
    out, lse = result
    rows = ((row, request) for row, request in enumerate(sample.requests) if request.live)
    return {r.name: (out[sample.tokens_of(i)], lse.T[sample.tokens_of(i)]) for i, r in rows}


def assert_same(actual, expected, exactly=False):
    """Compare two results of `by_request`."""
    assert actual.keys() == expected.keys()
    for name, (out, lse) in expected.items():
        tolerance = 0 if exactly else TOLERANCE[out.dtype]
        wrong = mismatch("out", actual[name][0], out, tolerance)
        wrong = wrong or mismatch("lse", actual[name][1], lse, tolerance)
        assert wrong is None, f"request {name}: {wrong}"


def launches_of(call):
    """The launches that `call` would make. None of them runs."""
    launches = []
    with intercept(launches.append):
        call()
    return launches


class Traffic:
    """Bytes that each program really loads from some tensors."""

    def __init__(self, *tensors):
        self.addresses = {tensor.data_ptr() for tensor in tensors}
        self.by_program = Counter()

    @property
    def total(self):
        return self.by_program.total()

    @property
    def busiest(self):
        return max(self.by_program.values())

    def begin(self, kernel, arguments):
        pass

    def load(self, program, tensor, offsets, mask):
        if tensor.data_ptr() in self.addresses:
            lanes = offsets.size if mask is None else int(mask.sum())
            self.by_program[program] += lanes * tensor.itemsize

    def store(self, program, tensor, offsets, mask, values):
        pass


def kv_traffic(sample, *, cores=20, **settings):
    """Run a sample, check its result, and count its loads of keys and values."""
    from ascend_attn.interpreter import watch

    with watch(traffic := Traffic(sample.k, sample.v)):
        assert_right(sample, cores=cores, **settings)
    return traffic


def page_bytes(sample):
    return sample.k[0].nbytes + sample.v[0].nbytes


def ring_bytes(plan):
    return sum(part.nbytes for part in plan.ring or () if part is not None)
