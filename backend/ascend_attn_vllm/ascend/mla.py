"""MLA on vllm-ascend. Projections, rotation and cache writes stay with CANN; attention is ours.

vllm-ascend sorts a step's decode rows before its prefill rows. Decode rows, MTP's included, attend
to the latent cache with absorbed queries, from lengths on the device; only they enter graphs.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch
from vllm import envs
from vllm.v1.attention.backend import AttentionCGSupport
from vllm_ascend.attention.mla_v1 import (
    AscendMLABackend,
    AscendMLAImpl,
    AscendMLAMetadata,
    AscendMLAMetadataBuilder,
)
from vllm_ascend.ops.rotary_embedding import get_cos_and_sin_mla

from ascend_attn import Geometry
from ascend_attn.layers.mask import UNMASKED
from ascend_attn_vllm import startup
from ascend_attn_vllm.ascend.mla_prefill import ExpandedAttention, chunk_tokens, peak_bytes
from ascend_attn_vllm.builder import SharedBuilder
from ascend_attn_vllm.latent import LatentImpl
from ascend_attn_vllm.plans import max_tokens, new_plan
from ascend_attn_vllm.selection import stock_prefill
from ascend_attn_vllm.step import Metadata


@dataclass(kw_only=True)
class MlaStep(Metadata, AscendMLAMetadata):
    """Our fields describe the decode rows alone."""

    expanded: ExpandedAttention


class MlaBuilder(SharedBuilder, AscendMLAMetadataBuilder):
    stock: Any = AscendMLAMetadataBuilder  # the base whose work it adds to
    reorder_batch_threshold = AscendMLAMetadataBuilder.reorder_batch_threshold

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        layers = vllm_config.compilation_config.static_forward_context
        with ExitStack() as patches:
            for name in layer_names:  # FlashMLA's metadata would bypass `_forward_decode`
                patches.enter_context(patch.object(layers[name].impl, "use_flashmla", False))
            self.stock.__init__(self, kv_cache_spec, layer_names, vllm_config, device)
        SharedBuilder.__init__(self, kv_cache_spec, layer_names, vllm_config, device)
        self.chunked_prefill_enabled = True  # prefix caching alone also leaves cached context
        if envs.VLLM_BATCH_INVARIANT:
            # Expanded and absorbed attention round differently, so every row takes one path.
            self.decode_threshold = vllm_config.scheduler_config.max_num_batched_tokens

        layer = layers[layer_names[0]]
        self.stock_prefill = layer.impl.stock_prefill
        self.chunked_prefill_workspace_size = layer.impl.context_chunk()
        geometries = layer.impl.expanded_geometries()
        startup.prepare(((layer, geometry) for geometry in geometries), device)
        self.expanded = ExpandedAttention(*(new_plan(g, vllm_config, device) for g in geometries))

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        return AttentionCGSupport.UNIFORM_BATCH  # the layer splits its batch on the host

    def make_metadata(self, common: Any, **fields: Any) -> Metadata:
        stock = self.stock.build(self, 0, common)
        if stock.prefill is not None and not self.stock_prefill:
            self.expanded.refresh(stock.prefill)
        decode_rows = {
            "seqused_k": common.seq_lens[: stock.num_decodes],
            "num_tokens": stock.num_decode_tokens,
        }
        return MlaStep(**(fields | decode_rows | vars(stock)), expanded=self.expanded)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        super().update_draft_decode_metadata(metadata)
        if self.use_mla_rope:  # the angles sit in a fixed buffer, and the positions have moved
            get_cos_and_sin_mla(metadata.decode.input_positions, use_cache=True)


class MlaImpl(LatentImpl, AscendMLAImpl):
    builder: Any = MlaBuilder
    stock_prefill = False
    use_flashmla: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # `use_flashmla` also selects pages that interleave latents and rotary keys, at the cost of
        # a second cache write. Connectors transfer raw pages, so the layout must match stock's.
        self.use_flashmla &= self.vllm_config.kv_transfer_config is not None
        # Each of these would bypass `_forward_decode`.
        self.use_quant_flashmla = self.use_a3_mla_sink = False
        self.a3_mla_adapter = None
        exact = self.vllm_config.model_config.dtype == torch.bfloat16  # stock rounds to that
        self.stock_prefill = stock_prefill() and exact and not envs.VLLM_BATCH_INVARIANT

    @property
    def kv_dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.dtype  # a checkpoint may leave some layers unquantised

    @property
    def kv_descale(self) -> torch.Tensor | None:  # type: ignore[override]
        return getattr(self, "fak_descale_float", None)  # stock sets it as FP8 weights load

    def expanded_geometries(self) -> tuple[Geometry, Geometry]:
        """Of a prefill's attention to its new tokens, and to its cached context."""
        causal = Geometry(
            q_heads=self.num_heads,
            kv_heads=self.num_heads,
            head_dim=self.qk_head_dim,
            v_head_dim=self.v_head_dim,
            page_size=0,
            dtype=self.vllm_config.model_config.dtype,
        )
        return causal, replace(causal, mask=UNMASKED)

    def context_chunk(self) -> int:
        stock = self.builder.determine_chunked_prefill_workspace_size(self.vllm_config)
        if self.stock_prefill:  # it holds a result for each chunk, so it needs few
            return stock
        return chunk_tokens(self, self.expanded_geometries()[0], stock)

    def forward(
        self,
        layer_name: str,
        hidden_states: torch.Tensor,
        kv_cache: Any,
        attn_metadata: MlaStep | None,
        output: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # memory profiling, which must see the largest prefill
            sizes = max_tokens(self.vllm_config), self.context_chunk()
            peak = peak_bytes(self, self.expanded_geometries()[0], *sizes)
            hidden_states.new_empty(peak, dtype=torch.uint8)
        return super().forward(layer_name, hidden_states, kv_cache, attn_metadata, output)

    def _forward_decode(self, inputs: Any, block_size: int, step: MlaStep) -> torch.Tensor:
        caches = inputs.k_nope, inputs.k_pe
        latent, _ = self.attend_latent(*self._queries(inputs), *caches, step, self.layer_name)
        return self._v_up_proj_batch_major(latent)

    def _queries(self, inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Beside an FP8 cache they come in FP8, with their rotary part divided by both scales."""
        q_nope, q_pe = inputs.ql_nope, inputs.q_pe
        if not self.fa_quant_layer:
            return q_nope, q_pe
        scale = inputs.dequant_scale_q_nope.reshape(len(q_nope), -1, 1)[:, : q_nope.shape[1]]
        dtype = self.vllm_config.model_config.dtype
        return (q_nope.float() * scale).to(dtype), (q_pe * (scale * self.kv_descale)).to(dtype)

    def _forward_prefill(
        self,
        q_nope: torch.Tensor,
        q_pe: torch.Tensor,
        k_nope: torch.Tensor,
        k_pe: torch.Tensor,
        value: torch.Tensor,
        caches: tuple[torch.Tensor, torch.Tensor],
        step: MlaStep,
    ) -> torch.Tensor:
        if self.stock_prefill:
            return super()._forward_prefill(q_nope, q_pe, k_nope, k_pe, value, caches, step)
        query, keys = torch.cat((q_nope, q_pe), -1), (k_nope, k_pe)
        return step.expanded.attend(self, query, keys, value, caches, step).flatten(1)


class MlaBackend(AscendMLABackend):
    @staticmethod
    def get_impl_cls() -> type:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type:
        return MlaBuilder
