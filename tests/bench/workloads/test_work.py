"""The counted work behind GB/s and TFLOP/s."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from ascend_attn import reference
from ascend_attn.layers.mask import OPTIONS, Mask
from ascend_attn_bench.workloads.batches import Batch, prefill, shared_prefix
from ascend_attn_bench.workloads.shapes import Shape
from ascend_attn_bench.workloads.work import work_of
from tests.bench.benchmark.fake_device import workload


@given(
    st.integers(1, 60),
    st.integers(0, 60),
    st.builds(Mask.of, st.booleans(), **dict.fromkeys(OPTIONS, st.integers(0, 40))),
)
def test_the_count_agrees_with_the_keys_that_the_reference_weighs(queries, cached, mask):
    keys = queries + cached
    shape = Shape(1, 1, 16, mask=mask)
    case = workload(shape, Batch((queries,), (keys,)), page_size=16)
    weights = reference.varlen_attention(
        torch.zeros(queries, 1, 1),
        torch.zeros(keys, 1, 1),
        torch.eye(keys)[:, None],
        cu_seqlens_q=torch.tensor([0, queries]),
        cu_seqlens_k=torch.tensor([0, keys]),
        **vars(mask),
    )
    seen = weights[:, 0] > 0
    work = work_of(case)
    assert work.flops == 4 * 16 * seen.sum()
    assert work.kv_bytes == 4 * 16 * seen.any(0).sum()
    assert work.pages == len((seen.any(0).nonzero() // 16).unique())


def test_a_shared_page_counts_once():
    work = work_of(workload(Shape(32, 8, 128), shared_prefix(16, 8192, 256, groups=2)))
    assert work.pages == 2 * 64 + 16 * 2
    assert work.kv_bytes == work.page_bytes == work.pages * 128 * 4096


def test_a_latent_cache_counts_once_for_keys_and_values():
    work = work_of(workload(Shape(16, 1, 512, rope_dim=64), Batch((1,), (1000,))))
    assert (work.kv_bytes, work.flops) == (1000 * 576 * 2, 2 * 1000 * 16 * (576 + 512))


def test_a_write_reads_and_stores_each_token():
    case = workload(Shape(32, 8, 128), prefill(10), "write", kv_dtype=torch.int8)
    assert work_of(case).bytes == 10 * 2048 * (2 + 1)
