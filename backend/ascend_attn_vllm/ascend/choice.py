"""Which layers we take from vllm-ascend, which stay with it, and which options stop start-up."""

from collections.abc import Iterator
from typing import Any

_DENSE = {
    "vllm_ascend.attention.attention_v1.AscendAttentionBackend": "AscendBackend",
    # Chosen in its place for some pairs of target and draft; they use the same cache.
    "vllm_ascend.attention.fa_v1.AscendFlashAttentionBackend": "InPlaceOfFlash",
    "vllm_ascend.attention.flash_attention_v3.AscendFlashAttentionBackend": "InPlaceOfFlash3",
}
_MLA = "vllm_ascend.attention.mla_v1.AscendMLABackend"
# These speculators plan MLA drafts on the host, in the terms of CANN's operators.
_BLOCK_DRAFTERS = ("dflash_head", "dspark_head")


def choose_backend(stock: str, layer: Any) -> str:
    """The class path for the layer that vLLM's selector describes, given vllm-ascend's answer."""
    from vllm.compilation import backends
    from vllm.config import get_current_vllm_config

    from ascend_attn_vllm.backend import refuse, require_support, unsupported_splits

    config = get_current_vllm_config()
    refuse(_unsupported_anywhere(config, layer, stock))
    if stock in _DENSE:
        from ascend_attn_vllm.ascend import attention, c8

        refuse(_unsupported_dense(config, layer))
        require_support(attention.AscendBackend, layer)
        c8.keep_our_impl()
        return f"{attention.__name__}.{_DENSE[stock]}"
    if stock == _MLA and backends.model_tag not in _BLOCK_DRAFTERS:
        refuse(_unsupported_mla(layer))
        refuse(unsupported_splits(layer))
        name = "mla_shards.ShardedMlaBackend" if layer.use_dcp else "mla.MlaBackend"
        return f"{__package__}.{name}"
    return stock


def _unsupported_anywhere(config: Any, layer: Any, stock: str) -> Iterator[str]:
    from vllm_ascend.ascend_config import get_ascend_config

    if stock.startswith("vllm_ascend._310p."):
        yield "the Ascend 310P"
    if stock.startswith("vllm_ascend.attention.fa3_v1."):
        yield "rl_config.enable_training_consistency, which needs FlashAttention 3"
    if get_ascend_config().xlite_graph_config.enabled:
        yield "xlite_graph_config, which runs its own attention"
    if config.model_config is not None and config.model_config.is_diffusion:
        yield "diffusion models"


def _unsupported_dense(config: Any, layer: Any) -> Iterator[str]:
    from vllm_ascend.utils import is_qfa_int8_kv_quant

    c8 = getattr(config.quant_config, "enable_c8_quant", False)
    if is_qfa_int8_kv_quant(config):
        yield "checkpoints with dynamic int8 queries and keys (QK_INT8_DYNAMIC_V_INT8)"
    elif layer.kv_cache_dtype == "int8" and not c8:
        yield "--kv-cache-dtype int8 without the scales of a C8 checkpoint"
    if c8 and config.kv_transfer_config:
        yield "a C8 checkpoint with --kv-transfer-config, whose connectors send NZ pages"


def _unsupported_mla(layer: Any) -> Iterator[str]:
    from vllm import envs
    from vllm_ascend.ascend_config import get_ascend_config

    from ascend_attn.chips import current_chip

    if get_ascend_config().enable_kv_nz:
        yield "NZ caches (enable_kv_nz)"
    fp8 = ["fp8"] * current_chip().fp8
    if layer.kv_cache_dtype not in (None, "auto", "float16", "bfloat16", *fp8):
        yield f"a quantised MLA cache but for fp8 on A5 (--kv-cache-dtype {layer.kv_cache_dtype})"
    if envs.VLLM_BATCH_INVARIANT and (layer.use_pcp or layer.use_dcp):
        yield "VLLM_BATCH_INVARIANT=1 for MLA with context parallelism"
    if layer.has_sliding_window:
        yield "MLA with a sliding window"
    if layer.use_adaptive_verification:
        yield "MLA with enable_adaptive_verification"
