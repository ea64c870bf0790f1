"""Habits that cost nothing in the interpreter, but matter on the chip."""

import pytest

from ascend_attn.device.attend import automatic
from ascend_attn.device.attend.pipelined import strips
from ascend_attn.samples import Arrangement, MergeSample, Request, Sample, WriteSample
from tests.kernels.support import BF16, FP16, Traffic, assert_right, interpreted, small

pytestmark = interpreted


class MaskedStores(Traffic):
    """The bytes in each row of a store that is partly masked."""

    def __init__(self):
        super().__init__()
        self.widths = set()

    def store(self, program, tensor, offsets, mask, values):
        if mask is not None:
            self.widths |= {int(n) * tensor.itemsize for n in mask.sum(-1).flat if n}


def test_no_masked_store_is_narrower_than_32_bytes(each_schedule):
    """Ascend hardware has been reported to lose such stores."""
    from ascend_attn.interpreter import watch

    geometry = small(dtype=BF16)
    requests = [(1, 200), (3, 40), (150, 300), *[Request(1, 330, (0,) * 20)] * 4, (1, 0)]
    with watch(stores := MaskedStores()):
        assert_right(Sample(geometry, requests, Arrangement(pad_tokens=3)), cores=7)
        WriteSample(geometry).run()
        MergeSample(5, 3, 16, BF16).run(return_softmax_lse=True)
    assert min(stores.widths) >= 32


@pytest.mark.parametrize(
    ("schedule", "window", "edges"),
    [("automatic", -1, 1), ("automatic", 600, 3), ("pipelined", -1, 2), ("pipelined", 600, 4)],
)
def test_prefill_masks_only_the_tiles_on_an_edge(schedule, window, edges, monkeypatch):
    """In the pipelined schedule, an odd tile beside the edge joins its round.

    The type is float16, whose diagonal the cube cannot mask.
    """
    monkeypatch.setenv("ASCEND_ATTN_SCHEDULE", schedule)
    stage = automatic if schedule == "automatic" else strips
    masked, mask = [], stage.mask_scores

    def counted(scores, *rest):
        masked.append(scores.handle.data.size)
        return mask(scores, *rest)

    monkeypatch.setattr(stage, "mask_scores", counted)
    geometry = small(1, 1, page_size=128, dtype=FP16, window_size=(window, 0))
    assert_right(Sample(geometry, [(1536, 1536)]))
    assert 0 < sum(masked) <= edges * 1536 * 128
