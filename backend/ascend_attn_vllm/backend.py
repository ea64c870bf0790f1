"""What the backend tells vLLM that it can do, on every device."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from ascend_attn_vllm.selection import BACK_TO_STOCK


class SharedBackend:
    """Goes before an `AttentionBackend` in an adapter's bases."""

    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "int8", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = True

    def __init_subclass__(cls) -> None:
        # For chunked local attention, vLLM derives a backend whose builder cuts the batch up on
        # the host, which rules out graphs. Our planner knows chunks, so our builder stays.
        super().__init_subclass__()
        if cls.__name__.startswith("ChunkedLocalAttention_"):
            delattr(cls, "get_builder_cls")

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # must be a member of vLLM's AttentionBackendEnum

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_pcp(cls) -> bool:
        return True

    @classmethod
    def supports_dcp(cls) -> bool:
        return cls.is_mla()  # type: ignore[attr-defined]

    # The two calls that MiMo makes on the backend that it picks: see `claim_diffkv`.

    @classmethod
    def is_supported_on_current_device(cls, **layer: Any) -> bool:
        return True

    @classmethod
    def set_head_size_v(cls, head_size_v: int) -> None:
        """Nothing to keep: the builder reads it from each layer."""


def claim_diffkv(backend_path: str) -> None:
    """Serve models whose V heads differ in size, which pick a GPU backend past the selector."""
    register_backend(AttentionBackendEnum.FLASH_ATTN_DIFFKV, backend_path)


def refuse(causes: Iterable[str]) -> None:
    if named := " or ".join(causes):
        raise ValueError(f"ascend-attn does not support {named}. Change that, or {BACK_TO_STOCK}.")


def unsupported_splits(layer: Any) -> Iterator[str]:
    """What cannot go together, of context parallelism, images and this layer of vLLM's selector."""
    prefill, decode = "--prefill-context-parallel-size", "--decode-context-parallel-size"
    if layer.use_dcp and not layer.use_mla:
        yield f"{decode} above 1 for a layer that is not MLA"
    if layer.use_pcp and layer.use_dcp:
        yield f"{prefill} together with {decode}"
    if layer.use_pcp and (layer.use_mm_prefix or layer.attn_type != AttentionType.DECODER):
        yield f"{prefill} above 1 with an encoder or bidirectional image tokens"
    if layer.use_mla and layer.use_mm_prefix:
        yield "MLA with bidirectional image tokens, unless with --language-model-only"


def require_support(backend: Any, selector_config: Any) -> None:
    """Stop start-up if `backend` cannot serve the layer that vLLM's selector describes."""
    refuse(unsupported_splits(selector_config))
    objections = backend.validate_configuration(device_capability=None, **selector_config._asdict())
    if objections:
        raise ValueError(
            f"ascend-attn cannot serve this configuration: {'; '.join(objections)} "
            f"(dtype {selector_config.dtype}, KV cache dtype {selector_config.kv_cache_dtype}, "
            f"block size {selector_config.block_size or 'default'}). "
            f"Change the option, or {BACK_TO_STOCK}."
        )
