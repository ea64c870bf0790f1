"""The metadata builder: it holds one plan for each layer geometry.

Captured launches read only the plans' fixed buffers and the runner's own, and a graph starts by
refreshing its plans from the latter. So a replay needs nothing from the host.
"""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport

from ascend_attn import Plan
from ascend_attn.repeats import Repeats
from ascend_attn_vllm import startup
from ascend_attn_vllm.images import ImageSpans
from ascend_attn_vllm.plans import geometry_of, is_decoder, new_plan, splits_prompts, starts_causal
from ascend_attn_vllm.selection import BACK_TO_STOCK
from ascend_attn_vllm.step import Metadata


class SharedBuilder:
    """Goes before an `AttentionMetadataBuilder` in an adapter's bases."""

    reorder_batch_threshold = None  # the planner takes rows in any order
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        self.kv_cache_spec = kv_cache_spec
        self.layer_names = layer_names
        self.vllm_config = vllm_config
        self.device = device
        self._plans: dict[bool, dict[str, Plan]] = {}
        self._repeats = Repeats()
        self._images: ImageSpans | None = None

        # Plan now, so that an unsupported layer or a failed self-check stops start-up.
        first = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        self._add_plans(starts_causal(first, vllm_config))
        self._decoder = is_decoder(first)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        return AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        common = common_attn_metadata
        plans = self._plans.get(common.causal) or self._add_plans(common.causal)
        if self._images:
            self._images.update(common)
        gathered = splits_prompts(self.vllm_config) and self.holds_all_ranks(common)
        metadata = self.make_metadata(
            common,
            plans=plans,
            repeats=self._repeats,
            cu_seqlens_q=common.query_start_loc,
            seqused_k=common.seq_lens,
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping[: None if gathered else common.num_actual_tokens],
            num_tokens=common.num_actual_tokens,
            gathered=gathered,
            mod_tensors=(self._images.vector,) if self._images else (),
        )
        if not self._decoder:  # vLLM gives cross attention new lengths, which no graph would see
            metadata.planners = dict.fromkeys(plans.values())
            for plan in metadata.planners:
                metadata.refresh(plan)
        return metadata

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Any:
        # Through `self.build`, which vLLM wraps for encoder and cross attention.
        return self.build(0, common_attn_metadata)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Have the next draft step replan, even if it runs other layers than the last."""
        metadata.planners.clear()

    def make_metadata(self, common: Any, **fields: Any) -> Metadata:
        """Hook for a platform that needs its own subclass of `Metadata`."""
        return Metadata(**fields)

    def holds_all_ranks(self, common: Any) -> bool:
        """Hook: whether a step has the slots of all ranks that split prompts. Drafts may not."""
        return len(common.slot_mapping) > common.num_actual_tokens

    def _add_plans(self, causal: bool) -> dict[str, Plan]:
        if not isinstance(causal, bool):
            raise ValueError(f"ascend-attn has no per-request causality: {BACK_TO_STOCK}.")
        layers = self.vllm_config.compilation_config.static_forward_context
        spec, geometries = self.kv_cache_spec, {}
        for name in self.layer_names:
            geometries[name] = geometry_of(layers[name], spec.block_size, spec.dtype, causal)
        startup.prepare(((layers[name], each) for name, each in geometries.items()), self.device)
        distinct = dict.fromkeys(geometries.values())
        if not self._images and any(each.mask.key_bounds for each in distinct):
            self._images = ImageSpans(self.vllm_config, self.device)
        plans = {each: new_plan(each, self.vllm_config, self.device) for each in distinct}
        self._plans[causal] = {name: plans[each] for name, each in geometries.items()}
        return self._plans[causal]
