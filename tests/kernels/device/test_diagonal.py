"""The cube masks the causal diagonal where that is exact, and leaves the rest to the softmax."""

import pytest
import torch

from ascend_attn.device.attend.pipelined import cube
from ascend_attn.samples import Sample
from tests.kernels.support import BF16, FP16, assert_right, interpreted, small

pytestmark = interpreted
PAGED = small(1, 1, page_size=128)


@pytest.fixture
def masked(monkeypatch):
    """An entry for each step that the cube masks."""
    steps, add = [], cube.add_diagonal
    monkeypatch.setattr(cube, "add_diagonal", lambda *args: steps.append(1) or add(*args))
    return steps


@pytest.mark.parametrize("page_size", [0, 16, 128])
@pytest.mark.parametrize("before", [0, 1, 127, 300])
def test_it_is_right_at_every_alignment(page_size, before, masked):
    assert_right(Sample(small(1, 1, page_size=page_size), [(300, 300 + before), (130, 256)]))
    assert masked


@pytest.mark.parametrize("scale", [0.0, -0.25, 2e-38])
def test_no_scale_undoes_the_mask(scale):
    assert_right(Sample(PAGED, [(384, 384)], softmax_scale=scale))


def test_queries_before_the_first_key_see_nothing():
    assert_right(Sample(PAGED, [(300, 256)]))


def test_huge_scores_stay_hidden():
    assert_right(Sample(small(1, 1, page_size=128, dtype=BF16), [(256, 256)], q_gain=2.0**40))


@pytest.mark.parametrize(
    ("geometry", "options"),
    [
        (PAGED, {"softcap": 5.0}),
        (small(1, 1, page_size=128, dtype=FP16), {}),
        (small(1, 1, page_size=128, kv_dtype=torch.int8), {"k_descale": 0.1, "v_descale": 0.1}),
    ],
    ids=["softcap", "float16", "int8"],
)
def test_it_is_left_out_where_the_mask_would_not_stay_huge(geometry, options, masked):
    assert_right(Sample(geometry, [(256, 256)], **options))
    assert not masked
