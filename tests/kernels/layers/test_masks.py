"""Each mask at every alignment of a query with the tiles of keys."""

import pytest

from ascend_attn.layers.mask import OPTIONS, Mask
from ascend_attn.samples import Arrangement, Sample
from ascend_attn.tiling.tiling import Tiling
from tests.kernels.support import assert_right, small

MASKS = {
    "causal": {},
    "no mask": {"causal": False},
    "own key only": {"window_size": (0, 0)},
    "two-sided": {"causal": False, "window_size": (35, 19)},
    "right side only": {"causal": False, "window_size": (-1, 3)},
    **{f"{name} 40": {"mask": Mask.of(**{name: 40})} for name in OPTIONS},
    **{f"two-sided {name} 40": {"mask": Mask.of(False, **{name: 40})} for name in OPTIONS},
    "window in chunks": {"window_size": (20, 0), "attention_chunk": 33},
}


@pytest.mark.parametrize(("name", "span"), [*((name, 1) for name in MASKS), ("two-sided", 2)])
def test_a_mask_at_every_alignment(name, span):
    requests = [(q_len, 66 + shift) for q_len in (1, 18) for shift in range(16)]
    more_queries_than_keys = [(3, 1), (18, 5), (50, 3)]
    requests += [(3, 66 + shift) for shift in range(0, 16, 3)]
    geometry, freed = small(2, 1, **MASKS[name]), Arrangement(freed_pages=True)
    sample = Sample(geometry, requests + more_queries_than_keys, freed)
    assert_right(sample, tiling=Tiling(16, (16,), 16, 16, span))
