"""In PyTorch, CANN's MLA prolog: the projections, norms, rotation and cache write in one operator.

It follows the documentation of `npu_mla_prolog_v3` in the torch-npu wheel.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest import mock

import torch

from tests.backend.ascend.fused_operators import npu_rms_norm, write_slots
from tests.backend.ascend.operators import npu_dynamic_quant, npu_interleave_rope

UNQUANTIZED, INT8 = 0, 2  # values of weight_quant_mode


def npu_mla_prolog_v3(
    token_x,
    weight_dq,
    weight_uq_qr,
    weight_uk,
    weight_dkv_kr,
    rmsnorm_gamma_cq,
    rmsnorm_gamma_ckv,
    rope_sin,
    rope_cos,
    kv_cache,
    kr_cache,
    cache_index,
    dequant_scale_x,
    dequant_scale_w_dq,
    dequant_scale_w_uq_qr,
    dequant_scale_w_dkv_kr,
    quant_scale_ckv,
    rmsnorm_epsilon_cq,
    rmsnorm_epsilon_ckv,
    weight_quant_mode,
    kv_cache_quant_mode,
    query_quant_mode,
):
    """CANN quantises the cache to FP8 only with FP8 weights. This accepts bfloat16 weights too."""
    assert weight_quant_mode in (UNQUANTIZED, INT8), weight_quant_mode
    assert kv_cache.dtype == (torch.float8_e4m3fn if kv_cache_quant_mode else torch.bfloat16)
    assert query_quant_mode == kv_cache_quant_mode
    assert kr_cache.dtype == rope_cos.dtype == torch.bfloat16 and cache_index.dtype == torch.int64
    assert len(token_x) == len(cache_index) == len(rope_cos) == len(rope_sin)
    head_count, nope_dim, rank = weight_uk.shape
    assert head_count.bit_count() == 1, head_count
    angles = rope_cos[:, None], rope_sin[:, None]

    compressed = project(token_x, dequant_scale_x, weight_dq, dequant_scale_w_dq)
    compressed, scale = npu_rms_norm(compressed, rmsnorm_gamma_cq, rmsnorm_epsilon_cq)[0], None
    if weight_quant_mode == INT8:
        compressed, scale = npu_dynamic_quant(compressed, torch.int8)
    query = project(compressed, scale, weight_uq_qr, dequant_scale_w_uq_qr)
    query = query.unflatten(-1, (head_count, -1))
    absorbed = torch.einsum("thd,hdr->thr", query[..., :nope_dim], weight_uk).contiguous()

    kv = project(token_x, dequant_scale_x, weight_dkv_kr, dequant_scale_w_dkv_kr)
    latent, _ = npu_rms_norm(kv[:, :rank], rmsnorm_gamma_ckv, rmsnorm_epsilon_ckv)
    query_rope, query_scale = npu_interleave_rope(query[..., nope_dim:], *angles), torch.empty(0)
    if kv_cache_quant_mode:
        latent = (latent * quant_scale_ckv).to(kv_cache.dtype)
        absorbed, query_scale = npu_dynamic_quant(absorbed, kv_cache.dtype)
        query_scale = query_scale[..., None]
        query_rope = (query_rope * quant_scale_ckv / query_scale).bfloat16()
    write_slots(kv_cache, cache_index, latent)
    write_slots(kr_cache, cache_index, npu_interleave_rope(kv[:, None, rank:], *angles))
    return absorbed, query_rope, query_scale, torch.empty(0), torch.empty(0)


def project(inputs, token_scale, weight, channel_scale):
    product = inputs.float() @ weight.float()
    if weight.dtype == torch.int8:
        product = product * token_scale.view(-1, 1) * channel_scale
    return product.bfloat16()


KERNELS = {"npu_mla_prolog_v3": npu_mla_prolog_v3}


def add_cann_package():
    """`cann_ops_transformer` ships with CANN. Its `mla_prolog` is what MLAPO calls."""
    for name in "cann_ops_transformer", "cann_ops_transformer.ops":
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__spec__ = ModuleSpec(name, None)
    sys.modules["cann_ops_transformer"].mla_prolog = torch.ops.npu.npu_mla_prolog_v3
    # Where these exist, stock on A5 selects FlashMLA, which would bypass our decode.
    operators = sys.modules["cann_ops_transformer.ops"]
    operators.flash_mla = operators.flash_mla_metadata = mock.Mock(
        side_effect=AssertionError("FlashMLA was called")
    )
