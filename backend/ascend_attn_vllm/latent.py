"""What the MLA backends of both adapters share: attention over the latent cache."""

from typing import Any

import torch
from vllm import envs

from ascend_attn import Geometry, mla_attention
from ascend_attn.device.plan.records import LSE_LANES
from ascend_attn_vllm.step import Metadata


class LatentImpl:
    """Goes before an `MLAAttentionImpl` in an adapter's bases.

    Under decode context parallelism, it attends with the heads of all ranks to this rank's keys.
    """

    supports_pcp = supports_dcp = can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    scale: float
    vllm_config: Any
    dcp_rank: int
    dcp_world_size: int
    kv_dtype: torch.dtype | None = None  # of a quantised latent cache
    kv_descale: torch.Tensor | None = None

    def options(self, layer: Any, geometry: Geometry) -> dict[str, Any]:
        """Results are merged over ranks, and in a prefill, which has no cache, over chunks."""
        merged = self.dcp_world_size > 1 or not geometry.paged
        scale = {"kv_descale": self.kv_descale} if geometry.quantized else {}
        return {"softmax_scale": self.scale, "return_softmax_lse": merged, **scale}

    def geometry(self, layer: Any, page_size: int, stored: object, causal: bool) -> Geometry:
        interleave = self.vllm_config.parallel_config.cp_kv_cache_interleave_size
        return Geometry(
            q_heads=layer.num_heads * self.dcp_world_size,
            kv_heads=1,
            head_dim=layer.kv_lora_rank,
            page_size=page_size,
            dtype=layer.act_dtype,
            kv_dtype=self.kv_dtype,
            latent=True,
            rope_dim=layer.qk_rope_head_dim,
            causal=causal,
            shard=(self.dcp_rank, self.dcp_world_size, interleave),
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        )

    def attend_latent(
        self,
        q_nope: torch.Tensor,
        q_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        pe_cache: torch.Tensor,
        step: Metadata,
        layer_name: str,
    ) -> tuple[torch.Tensor, Any]:
        """Returns [tokens, heads, rank], and on a shard the log-sum-exp [tokens, heads]."""

        def call() -> None:
            mla_attention(
                q_nope,
                q_pe,
                kv_cache,
                pe_cache,
                **step.batch,
                **self.options(None, plan.geometry),
                causal=plan.geometry.mask.causal,
                shard=plan.geometry.mask.shard,
                batch_invariant=plan.geometry.batch_invariant,
                out=out,
                plan=plan,
            )

        plan, out = step.plan_for(layer_name), q_nope.new_empty(q_nope.shape)
        rows = {"q": q_nope, "q_rope": q_pe, "out": out, "k": kv_cache, "k_rope": pe_cache}
        if self.dcp_world_size > 1:
            rows["lse"] = out.new_empty((*out.shape[:2], LSE_LANES.value), dtype=torch.float32)
        step.repeat_attention(layer_name, call, kv_cache.untyped_storage(), **rows)
        return out, rows["lse"][..., 0].contiguous() if "lse" in rows else None
