"""MLA behind upstream vLLM's layer. Every token attends to the latent cache, prefill included."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionMetadataBuilder, MLAAttentionImpl

from ascend_attn import reshape_and_cache
from ascend_attn_vllm.builder import SharedBuilder
from ascend_attn_vllm.cpu.attention import CpuBackend
from ascend_attn_vllm.latent import LatentImpl
from ascend_attn_vllm.step import Metadata


@dataclass(kw_only=True)
class MlaMetadata(Metadata):
    """Tells vLLM's layer that all tokens are decodes, so that it absorbs their queries."""

    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0

    # For the layer's merge over ranks

    @property
    def decode(self) -> "MlaMetadata":
        return self

    @property
    def seq_lens(self) -> torch.Tensor:
        return self.seqused_k

    @property
    def query_start_loc(self) -> torch.Tensor:
        return self.cu_seqlens_q


class NoPrefillBackend:
    """vLLM's layer insists on building one, but calls it only for prefill tokens."""

    def __init__(self, **dimensions: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "NONE"


class CpuMlaBuilder(SharedBuilder, AttentionMetadataBuilder):
    def make_metadata(self, common: Any, **fields: Any) -> Metadata:
        tokens = common.num_actual_tokens
        return MlaMetadata(
            num_actual_tokens=tokens,
            num_decode_tokens=tokens,
            num_decodes=common.num_reqs,
            **fields,
        )


class CpuMlaImpl(LatentImpl, MLAAttentionImpl):
    def __init__(self, scale: float, kv_lora_rank: int, **layer: Any) -> None:
        self.scale = float(scale)
        self.rank = kv_lora_rank
        self.vllm_config = get_current_vllm_config()

    def do_kv_cache_update(
        self,
        latent: torch.Tensor,
        rope: torch.Tensor,
        kv_cache: torch.Tensor,
        slots: torch.Tensor,
        *quantisation: Any,
    ) -> None:
        if kv_cache.numel():
            reshape_and_cache(latent.unsqueeze(1), rope, *self._split_cache(kv_cache), slots)

    def forward_mqa(
        self, q: Any, kv_cache: torch.Tensor, step: Metadata, layer: Any
    ) -> tuple[torch.Tensor, Any]:
        """`q` is its two parts, or one tensor if it was gathered from all ranks."""
        q_nope, q_pe = q if isinstance(q, tuple) else q.tensor_split([self.rank], -1)
        return self.attend_latent(
            q_nope, q_pe, *self._split_cache(kv_cache), step, layer.layer_name
        )

    def _split_cache(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = kv_cache.unsqueeze(2)
        return rows[..., : self.rank], rows[..., self.rank :]


class CpuMlaBackend(CpuBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto"]

    @staticmethod
    def get_impl_cls() -> type:
        return CpuMlaImpl

    @staticmethod
    def get_builder_cls() -> type:
        return CpuMlaBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return False

    @classmethod
    def supports_sink(cls) -> bool:
        return False
