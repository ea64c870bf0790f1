"""The shared backend, bound to vllm-ascend's classes, cache layouts and KV connectors."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch_npu
from vllm.compilation import backends
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder
from vllm_ascend.attention.attention_v1 import (
    AscendAttentionBackend,
    AscendAttentionBackendImpl,
    AscendMetadata,
)
from vllm_ascend.attention.utils import notify_kv_cache_written, split_decodes_and_prefills
from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.attention_fence import (
    attention_transfer_window,
)

from ascend_attn_vllm.ascend import cann, handover
from ascend_attn_vllm.backend import SharedBackend
from ascend_attn_vllm.builder import SharedBuilder
from ascend_attn_vllm.impl import SharedImpl
from ascend_attn_vllm.plans import splits_prompts
from ascend_attn_vllm.step import Metadata


@dataclass(kw_only=True)
class AscendStep(Metadata, AscendMetadata):
    """Our metadata, with the fields of vllm-ascend's that are read outside attention."""

    halves: dict[str, handover.Handover | None] = field(default_factory=dict)  # by layer name


class AscendBuilder(SharedBuilder, AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._handed = handover.layers_of(self.vllm_config).intersection(self.layer_names)

    def holds_all_ranks(self, common: Any) -> bool:
        return common.pcp_context is not None

    def make_metadata(self, common: Any, **fields: Any) -> Metadata:
        # Linear layers choose fused operators by these counts, which come from host offsets.
        decodes, prefills, decode_tokens, _ = split_decodes_and_prefills(
            common,
            decode_threshold=self.vllm_config.uniform_decode_query_len,
            treat_short_extends_as_decodes=not splits_prompts(self.vllm_config),
        )
        step = AscendStep(
            num_actual_tokens=common.num_actual_tokens,
            num_decodes=decodes,
            num_prefills=prefills,
            num_decode_tokens=decode_tokens,
            seq_lens_cpu=common.seq_lens_cpu,  # speculators write to it; nothing of ours reads it
            **fields,
        )
        if self._handed and prefills and common.causal:
            step.halves = dict.fromkeys(self._handed, handover.cut(step, common))
        return step


class AscendImpl(SharedImpl, AttentionImpl):
    # The layout is settled after the model is built, in each impl's `vllm_config`.
    heads_first = AscendAttentionBackendImpl.use_bnsd_kv_cache

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.c8_parts: tuple[slice, slice] | None = None  # this rank's, of K's and V's scales
        self.is_draft = backends.model_tag != "backbone"

    def split_cache(self, kv_cache: Any) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = kv_cache
        if self.heads_first:
            return keys.transpose(1, 2), values.transpose(1, 2)
        return keys, values

    def descales(self, layer: Any) -> tuple[Any, ...]:
        if self.c8_parts is None:
            return super().descales(layer)
        # Views of the layer's own parameters, so that new weights take effect.
        scales = layer.k_cache_scale[self.c8_parts[0]], layer.v_cache_scale[self.c8_parts[1]]
        return tuple(each.view(self.num_kv_heads, -1) if len(each) > 1 else each for each in scales)

    def write(self, *args: Any) -> None:
        super().write(*args)
        notify_kv_cache_written()

    def attend(
        self, layer: Any, query: torch.Tensor, kv_cache: Any, step: Any, out: torch.Tensor
    ) -> None:
        halves = step.halves.get(layer.layer_name)
        with attention_transfer_window():
            if halves is None or torch_npu.npu.is_current_stream_capturing():
                return super().attend(layer, query, kv_cache, step, out)
            ours, prompts, tokens = halves
            if tokens.start:
                super().attend(layer, query[: tokens.start], kv_cache, ours, out[: tokens.start])
            mask = step.plans[layer.layer_name].geometry.mask
            caches = self.caches(kv_cache)
            out[tokens] = cann.prefill(query[tokens], *caches, prompts, mask, self.scale)
            if tokens.stop < out.shape[0]:
                out[tokens.stop :] = 0


class AscendBackend(SharedBackend, AscendAttentionBackend):
    """Speculators accept only subclasses of vllm-ascend's backends."""

    @staticmethod
    def get_impl_cls() -> type:
        return AscendImpl

    @staticmethod
    def get_builder_cls() -> type:
        return AscendBuilder

    @staticmethod
    def get_runtime_shapes_and_dtypes(*args: Any, **kwargs: Any) -> Any:
        # It answers only when asked by its own name.
        return AscendAttentionBackend.get_runtime_shapes_and_dtypes(*args, **kwargs)


# Two subclasses remember which backend stock had chosen: see `host_wait`.


class InPlaceOfFlash(AscendBackend):
    pass


class InPlaceOfFlash3(AscendBackend):
    pass
