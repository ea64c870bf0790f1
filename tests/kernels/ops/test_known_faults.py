"""Small calls on which other attention backends have gone wrong."""

import pytest
import torch

from ascend_attn import Geometry
from ascend_attn.samples import Arrangement, Request, Sample
from tests.kernels.support import BF16, FP16, assert_right, layer_options


def case(requests, heads, *, dim=64, page=128, dtype=BF16, shape=(), memory=(), layer=(), **call):
    def build():
        geometry = Geometry(*heads, dim, page, dtype, **dict(shape))
        options = layer_options(geometry, **dict(layer)) | call
        return Sample(geometry, requests, Arrangement(**dict(memory)), **options)

    return build


def window(left, right=0, **rest):
    return {"window_size": (left, right), **rest}


CASES = {
    "values after the last key hold NaN": case([(1, 1), (1, 129), (3, 37)], (2, 1)),
    "a page lies beyond element 2**31": case(
        [(1, 130), (2, 5)], (2, 2), memory={"first_page": 131072}
    ),
    "offsets fall to zero in the padding": case(
        [(1, 40), (1, 130), (1, 7), *[(0, 0)] * 5],
        (4, 2),
        memory={"pad_tokens": 5, "pad_offsets": "zero"},
    ),
    "a padding row has a query and no keys": case([(1, 300), (1, 9), (1, 64), (1, 0)], (4, 1)),
    "q has more rows than the offsets cover": case([(65, 65)], (2, 1), memory={"pad_tokens": 7}),
    "the oldest key of a window is seen": case(
        [(1, 4), (1, 5), (1, 6), (1, 132), (1, 133)], (2, 1), shape=window(4)
    ),
    "pages before the window are freed": case(
        [(1, 200), (1, 81)], (2, 1), page=16, shape=window(31), memory={"freed_pages": True}
    ),
    "a window without a causal mask": case(
        [(150, 150), (5, 5)], (1, 1), shape=window(8, 8, causal=False)
    ),
    "scores far above the softcap": case(
        [(1, 40), (4, 20)], (2, 1), softcap=50, softmax_scale=0.25, q_gain=2048
    ),
    "scores below any finite mask value": case([(1, 1), (1, 2), (3, 3)], (8, 1), q_gain=2**20),
    "ALiBi with head size 80 on a cached prefix": case(
        [Request(5, 37, (0, 0)), Request(9, 41, (0, 0))],
        (4, 4),
        dim=80,
        page=16,
        dtype=FP16,
        layer={"alibi": True},
    ),
    "a sink counts once when early splits are empty": case(
        [(1, 1100), (1, 3)], (4, 1), shape=window(31), layer={"sinks": 4}
    ),
    "five query heads to a KV head": case([(27, 27), (1, 50)], (10, 2)),
    "head size 512": case([(6, 6), (1, 131)], (2, 1), dim=512),
    "pages of 544 tokens": case([(1, 545), (3, 600)], (2, 1), dim=256, page=544),
    "q is a slice of a fused QKV tensor": case(
        [(1, 20), (1, 33), (2, 17)], (4, 2), page=16, memory={"layout": "HND", "fused_q": True}
    ),
    "K and V are views of one buffer": case(
        [(1, 140), (4, 260)], (2, 2), memory={"layout": "interleaved"}
    ),
    "drafts of different lengths": case([(4, 520), (1, 128), (3, 129), (2, 2)], (6, 1)),
    "int8 scales apply to decode and prefill": case(
        [(1, 150), (20, 45)], (4, 2), shape={"kv_dtype": torch.int8}
    ),
    "an empty row's log-sum-exp is -inf": case([(1, 10), (1, 0), (1, 260)], (2, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_plain_call(name):
    sample = CASES[name]()
    assert sample.mismatch(sample.run()) is None


@pytest.mark.parametrize("name", CASES)
def test_with_a_plan_and_the_log_sum_exp(name):
    assert_right(CASES[name]())
