"""C8 checkpoints: an int8 KV cache with a scale for each channel."""

import functools
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm_ascend.quantization.methods.kv_cache.kv_c8 import AscendC8KVCacheAttentionMethod

from ascend_attn_vllm.ascend.attention import AscendImpl
from ascend_attn_vllm.selection import BACK_TO_STOCK


@functools.cache
def keep_our_impl() -> None:
    """vllm-ascend gives a C8 layer's impl a class of its own: hide ours, and take the scales."""
    method = AscendC8KVCacheAttentionMethod
    create, finish = method.create_weights, method.process_weights_after_loading

    def create_weights(self: Any, layer: Any) -> None:
        impl = layer.impl
        if isinstance(impl, AscendImpl):
            del layer.impl
        create(self, layer)
        layer.impl = impl

    def process_weights_after_loading(self: Any, layer: Any) -> None:
        finish(self, layer)
        if isinstance(layer.impl, AscendImpl):
            _take_scales(layer)

    method.create_weights = create_weights
    method.process_weights_after_loading = process_weights_after_loading


def _take_scales(layer: Any) -> None:
    for kind in "kv":
        scale, offset = (getattr(layer, f"{kind}_cache_{name}") for name in ("scale", "offset"))
        _refuse_offsets(layer.layer_name, offset, offset)
        # From now on graphs may hold the scale's address, which stock's loader would move.
        scale.weight_loader = functools.partial(_reload_in_place, layer.layer_name)
        offset.weight_loader = functools.partial(_refuse_offsets, layer.layer_name)
    layer.impl.c8_parts = (
        _own_part(len(layer.k_cache_scale), layer.num_kv_heads, layer.head_size),
        _own_part(len(layer.v_cache_scale), layer.num_kv_heads, layer.head_size_v),
    )


def _refuse_offsets(layer_name: str, parameter: torch.Tensor, offsets: torch.Tensor) -> None:
    if offsets.any():
        raise ValueError(
            f"ascend-attn supports symmetric int8 caches, but {layer_name} has non-zero "
            f"KV offsets. Quantise the cache symmetrically, or {BACK_TO_STOCK}."
        )


def _reload_in_place(layer_name: str, parameter: torch.Tensor, scales: torch.Tensor) -> None:
    if scales.numel() not in (1, len(parameter)):
        raise ValueError(
            f"{layer_name} was started with {len(parameter)} KV scale(s), so it cannot take "
            f"{scales.numel()}. Restart the server with the new checkpoint."
        )
    parameter.data.copy_(scales.flatten())


def _own_part(scales: int, kv_heads: int, dim: int) -> slice:
    """This rank's channels of a scale that is loaded whole. Ranks may share a KV head."""
    if scales in (1, kv_heads * dim):
        return slice(None)
    ranks = get_tensor_model_parallel_world_size()
    first = get_tensor_model_parallel_rank() * (scales // dim) // ranks
    return slice(first * dim, (first + kv_heads) * dim)
