"""One attention layer: write its keys and values to the cache, then attend as planned."""

from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pcp_group
from vllm.v1.attention.backend import AttentionType

from ascend_attn import Geometry, Plan, paged_attention, reshape_and_cache, varlen_attention
from ascend_attn.layers import spans
from ascend_attn_vllm.selection import BACK_TO_STOCK
from ascend_attn_vllm.step import Metadata


class SharedImpl:
    """Goes before an `AttentionImpl` in an adapter's bases."""

    supports_pcp = True
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **unknown: Any,
    ) -> None:
        if given := [name for name, value in unknown.items() if value is not None]:
            raise ValueError(
                f"ascend-attn does not implement this model's {', '.join(given)}: {BACK_TO_STOCK}."
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.attn_type = attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.uses_cache = attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER)
        self.quantized = kv_cache_dtype not in ("auto", "float16", "bfloat16")
        self.softcap = float(logits_soft_cap or 0.0)
        # vLLM builds the model with its device as torch's default.
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        )
        self.sinks = sinks  # the model's own parameter, so that new weights take effect
        self.vllm_config = get_current_vllm_config()

    def geometry(self, layer: Any, page_size: int, stored: torch.dtype, causal: bool) -> Geometry:
        # Some models clear the layer's window to keep all its pages, and leave it to the impl.
        reach = (self.sliding_window or 0) - 1  # vLLM counts the query's own position
        causal = causal and layer.attn_type == AttentionType.DECODER
        images = causal and self._sees_whole_images(layer)
        return Geometry(
            q_heads=layer.num_heads,
            kv_heads=layer.num_kv_heads,
            head_dim=layer.head_size,
            v_head_dim=layer.head_size_v,
            page_size=page_size if self.uses_cache else 0,
            dtype=layer.dtype,
            kv_dtype=_element_dtype(stored) if self.uses_cache else layer.dtype,
            causal=causal and not images,
            key_bounds=spans.key_bounds if images else None,
            window_size=(reach, -1 if causal else reach),
            attention_chunk=getattr(layer, "attention_chunk_size", 0),
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        )

    def _sees_whole_images(self, layer: Any) -> bool:
        if not layer.use_mm_prefix:
            return False
        text = self.vllm_config.model_config.hf_text_config
        only_in_windows = getattr(text, "use_bidirectional_attention", None) == "vision"  # Gemma 4
        return bool(self.sliding_window) or not only_in_windows

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: Any,
        attn_metadata: Metadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("ascend-attn does not fuse the quantisation of its output")
        if attn_metadata is None:  # memory profiling
            return output.zero_()
        if self.uses_cache:
            self.write(layer, key, value, kv_cache, attn_metadata)
            self.attend(layer, query, kv_cache, attn_metadata, output)
        else:
            self._attend_uncached(layer, query, key, value, attn_metadata, output)
        return output

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: Any, slots: torch.Tensor
    ) -> None:
        """The cache write. Drafters that project the context's keys themselves call it alone."""
        if self.uses_cache:
            k_descale, v_descale = self.descales(layer)
            caches = self.caches(kv_cache)
            reshape_and_cache(key, value, *caches, slots, k_descale=k_descale, v_descale=v_descale)

    def split_cache(self, kv_cache: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Hook: the platform's cache as K and V views of [pages, page_size, kv_heads, dim]."""
        raise NotImplementedError

    def descales(self, layer: Any) -> tuple[Any, Any]:
        """Hook: the factors that turn the quantised K and V back into values."""
        return (layer._k_scale, layer._v_scale) if self.quantized else (None, None)

    def options(self, layer: Any, geometry: Geometry) -> dict[str, Any]:
        """The arguments of this layer's attention call that its geometry does not give."""
        options = {
            "softmax_scale": self.scale,
            "softcap": self.softcap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
        }
        if self.uses_cache:
            options["k_descale"], options["v_descale"] = self.descales(layer)
        return options

    def write(self, layer: Any, key: Any, value: Any, kv_cache: Any, step: Metadata) -> None:
        """Store the step's keys and values, unless there are none or another layer's are used."""
        # By the layer, since some drafts are given their target only after they are built.
        if key is None or value is None or layer.kv_sharing_target_layer_name is not None:
            return
        slots = step.slot_mapping
        if step.gathered:  # every rank keeps all keys, so an idle one takes part too
            own = torch.cat((key, value), -1)[: len(slots) // get_pcp_group().world_size]
            widths = key.shape[-1], value.shape[-1]
            key, value = get_pcp_group().all_gather(own, 0).split(widths, -1)
        store = partial(self.do_kv_cache_update, layer, key, value, kv_cache, slots)
        tokens = slots.shape[0]
        name = layer.layer_name, tokens <= key.shape[0] == value.shape[0]  # or else `store` raises
        step.repeats.run(name, store, kv_cache, tokens, key=key, value=value, slots=slots)

    def attend(
        self, layer: Any, query: torch.Tensor, kv_cache: Any, step: Metadata, out: torch.Tensor
    ) -> None:
        def call() -> None:
            (keys, values), arguments = self.caches(kv_cache), self._arguments(layer, plan)
            arguments["mod_tensors"] = step.mod_tensors if plan.geometry.mask.key_bounds else ()
            paged_attention(query, keys, values, **step.batch, out=out, **arguments)

        plan = step.plan_for(layer.layer_name)
        step.repeat_attention(layer.layer_name, call, kv_cache, q=query, out=out)

    def caches(self, kv_cache: Any) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self.split_cache(kv_cache)
        if self.quantized:
            dtype = _element_dtype(keys.dtype)
            return keys.view(dtype), values.view(dtype)
        return keys, values

    def _attend_uncached(
        self, layer: Any, query: torch.Tensor, key: Any, value: Any, step: Metadata, out: Any
    ) -> None:
        offsets = step.cu_seqlens_q
        arguments = self._arguments(layer, step.plan_for(layer.layer_name))
        varlen_attention(
            query, key, value, cu_seqlens_q=offsets, cu_seqlens_k=offsets, out=out, **arguments
        )

    def _arguments(self, layer: Any, plan: Plan) -> dict[str, Any]:
        geometry = plan.geometry
        return dict(
            self.options(layer, geometry),
            plan=plan,
            batch_invariant=geometry.batch_invariant,
            **vars(geometry.mask),
        )


def _element_dtype(stored: torch.dtype) -> torch.dtype:
    """vLLM stores an FP8 cache as bytes."""
    return torch.float8_e4m3fn if stored == torch.uint8 else stored
