"""Every supported size and type, through the tiles that ship."""

import pytest
import torch

from ascend_attn import Geometry
from ascend_attn.chips import CHIPS
from ascend_attn.samples import LAYOUTS, Arrangement, Request, Sample
from tests.kernels.support import (
    BF16,
    FP16,
    FP32,
    QUANTIZED,
    assert_right,
    interpreted,
    latent,
    layer_options,
    small,
)

MIXED = [(1, 300), (3, 140), (1, 1), (40, 170), (1, 0)]


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("dim", [64, 80, 96, 128, 192, 256, 512])
def test_head_sizes(dim, dtype):
    assert_right(Sample(Geometry(4, 2, dim, 128, dtype), MIXED, q_gain=2))


@pytest.mark.parametrize(
    "heads", [(1, 1), (9, 3), (12, 12), (14, 2), (25, 25), (28, 4), (64, 4), (71, 1), (130, 1)]
)
def test_head_counts(heads):
    assert_right(Sample(small(*heads, page_size=64), [(1, 70), (2, 65), (19, 19)]), cores=5)


@pytest.mark.parametrize("page_size", [16, 32, 48, 80, 256, 400, 1024])
def test_page_sizes(page_size):
    requests = [(1, page_size), (2, page_size + 1), (20, 2 * page_size + 7)]
    assert_right(Sample(small(2, 1, page_size=page_size), requests))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "geometry",
    [small(v_head_dim=32), small(page_size=0), latent(), latent(rope_dim=0)],
    ids=["paged", "varlen", "mla", "mla without rope"],
)
def test_layouts(geometry, layout):
    assert_right(Sample(geometry, [(1, 50), (2, 17), (20, 20)], Arrangement(layout, fused_q=True)))


@pytest.mark.parametrize("scales", ["float", "tensor", "head", "channel"])
@pytest.mark.parametrize("kv_dtype", QUANTIZED)
def test_each_form_of_scale_on_each_tile(kv_dtype, scales):
    geometry = small(page_size=128, kv_dtype=kv_dtype, v_head_dim=32)
    requests = [(1, 700), (3, 140), (140, 140)]
    assert_right(Sample(geometry, requests, **layer_options(geometry, scales=scales)))


@pytest.mark.parametrize("gain", [2.0**-24, 2.0**24])
def test_a_quantised_cache_takes_queries_outside_the_range_of_float16(gain):
    geometry = small(dtype=BF16, kv_dtype=torch.int8)
    assert_right(Sample(geometry, [(1, 40), (3, 20)], q_gain=gain, softmax_scale=0.5 / gain))


@pytest.mark.parametrize("cores", [1, 7])
@pytest.mark.parametrize(
    "layer",
    [{"softcap": 1.5}, {"alibi": True}, {"sinks": 3}, {"softcap": 2, "alibi": True, "sinks": 0}],
    ids=str,
)
def test_each_option_on_each_tile_and_on_a_shared_prefix(layer, cores):
    geometry = small(page_size=128)
    sharing = [Request(q_len, 520 + 9 * q_len, (0,) * 4) for q_len in (1, 1, 2, 3)]
    requests = [(1, 700), (3, 140), *sharing, (140, 300)]
    assert_right(Sample(geometry, requests, **layer_options(geometry, **layer)), cores=cores)


@pytest.mark.parametrize("layer", [{"softcap": 30}, {"alibi": True}, {"sinks": 3000}], ids=str)
def test_huge_logits_across_splits(layer):
    geometry = small(dtype=BF16, page_size=128)
    options = layer_options(geometry, **layer)
    assert_right(Sample(geometry, [(1, 900), (3, 400)], q_gain=1024, **options), cores=7)


@interpreted
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "geometry",
    [
        Geometry(16, 1, 128, 128, BF16),
        Geometry(8, 2, 128, 128, BF16, torch.int8),
        Geometry(4, 2, 192, 128, BF16, v_head_dim=128),
        Geometry(16, 1, 512, 128, BF16, latent=True, rope_dim=64),
    ],
    ids=["Qwen3-235B", "int8", "MiMo", "DeepSeek"],
)
def test_each_chips_tiles(geometry, chip):
    sample = Sample(geometry, [(1, 300), (3, 140), (20, 20)], q_gain=2)
    assert_right(sample, sample.plan(chip=CHIPS[chip]))


@pytest.mark.parametrize("requests", [[(0, 0)], [(2, 0), (1, 0)], [(0, 9)]], ids=str)
def test_a_batch_of_nothing_but_padding(requests):
    assert_right(Sample(small(), requests, Arrangement(pad_tokens=2)))


def test_a_batch_without_tokens():
    out, lse = Sample(small(), [(0, 0)]).run(return_softmax_lse=True)
    assert (out.shape, lse.shape) == ((0, 4, 16), (4, 0))


@pytest.mark.parametrize(
    ("q_lens", "offsets"),
    [
        ([1, 1, 1, 1], [0, 1, 2, 3, 4, 3]),
        ([5, 1, 2, 0, 0], [0, 5, 6, 8, 6, 6]),
        ([3, 1, 1, 1], [0, 3, 4, 5, 6, 8]),
    ],
    ids=["a row without keys", "offsets fall back", "more offsets than lengths"],
)
def test_the_padding_that_vllm_ascend_makes(q_lens, offsets):
    lengths = {1: [30, 9, 17, 0], 5: [30, 9, 0, 0, 0], 3: [30, 9, 17, 40]}[q_lens[0]]
    spare = max(offsets) - sum(q_lens)
    sample = Sample(small(), zip(q_lens, lengths, strict=True), Arrangement(pad_tokens=spare))
    sample.arguments["cu_seqlens_q"] = sample.arguments["cu_seqlens_q"].new_tensor(offsets)
    assert_right(sample)


def test_a_strided_block_table_and_output():
    sample = Sample(small(), MIXED)
    table = sample.arguments["block_table"]
    sample.arguments["block_table"] = table.repeat(2, 2)[:, : table.shape[1]]
    wider = sample.q.new_full((len(sample.q), 6, 32), torch.nan)
    sample.run(out=wider[:, 1:5, :16])
    assert sample.mismatch(wider[:, 1:5, :16]) is None
    assert wider.isnan().sum() == wider.numel() - sample.q.numel()
