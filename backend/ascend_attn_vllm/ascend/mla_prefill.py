"""MLA prefill with keys and values expanded from the latents.

For DeepSeek's sizes that takes under a third of the multiplications of absorbed attention. Cached
context is expanded a chunk at a time, as vllm-ascend's builder cut it, and merged by log-sum-exp.
"""

from dataclasses import dataclass
from typing import Any

import torch
from vllm_ascend.device.device_op import DeviceOperator

from ascend_attn import Geometry, Plan, merge_attn_states, varlen_attention
from ascend_attn.device.plan.records import LSE_LANES

CHUNK_BYTES = 512 << 20  # for one chunk of expanded context


@dataclass(frozen=True)
class ExpandedAttention:
    new_tokens: Plan  # causal, refreshed once per step
    context: Plan  # refreshed for each chunk

    def refresh(self, prefill: Any) -> None:
        offsets = prefill.query_start_loc
        self.new_tokens.refresh(offsets, offsets, None, prefill.actual_seq_lengths_q[-1])

    def attend(
        self,
        impl: Any,
        query: torch.Tensor,
        keys: tuple[torch.Tensor, torch.Tensor],
        value: torch.Tensor,
        caches: tuple[torch.Tensor, torch.Tensor],
        step: Any,
    ) -> torch.Tensor:
        """`keys` are the new tokens' plain and rotary channels."""
        offsets, chunks = step.prefill.query_start_loc, step.prefill.chunked_context

        def over(plan: Plan, key_offsets: torch.Tensor, *keys_and_values: torch.Tensor) -> Any:
            return varlen_attention(
                query,
                *keys_and_values,
                cu_seqlens_q=offsets,
                cu_seqlens_k=key_offsets,
                softmax_scale=impl.scale,
                causal=plan.geometry.mask.causal,
                return_softmax_lse=True,
                plan=plan,
            )

        out, lse = over(self.new_tokens, offsets, torch.cat(keys, -1), value)
        if chunks:
            out = out.float()  # or each merge would round it again
            for index, key_offsets in enumerate(chunks.cu_seq_lens):
                self.context.refresh(offsets, key_offsets, None, len(query))
                part = over(self.context, key_offsets, *_expand(impl, caches, step, index))
                _, lse = merge_attn_states(out, lse, *part, out=out, return_softmax_lse=True)
                del part
        return out.to(query.dtype)


def _expand(
    impl: Any, caches: tuple[torch.Tensor, torch.Tensor], step: Any, index: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys and values of one chunk of cached context, gathered from all its shards."""
    chunks = step.prefill.chunked_context
    tokens = chunks.seq_tot[index]
    latent_cache, rope_cache = caches
    if not impl.qk_rope_head_dim:
        rope_cache = latent_cache  # CANN's gather fills neither output if one of them is empty
    latent = latent_cache.new_empty(tokens, 1, latent_cache.shape[-1])
    rope = rope_cache.new_empty(tokens, 1, rope_cache.shape[-1])
    rows = step.prefill.block_table, impl.get_context_seq_len_npu(index, step), chunks.starts[index]
    DeviceOperator.kv_cache_load(latent_cache, rope_cache, *rows, key=latent, value=rope)
    if impl.kv_descale is not None:
        latent = (latent.float() * impl.kv_descale).to(impl.vllm_config.model_config.dtype)
    rope = rope[..., : impl.qk_rope_head_dim].to(latent.dtype)
    latent, rope = impl._reorg_kvcache(latent, rope, chunks, index, tokens)

    expanded = impl.kv_b_proj(latent.squeeze(1))[0].unflatten(1, (impl.num_heads, -1))
    k_nope, values = expanded.split((impl.qk_nope_head_dim, impl.v_head_dim), -1)
    return torch.cat((k_nope, rope.expand(-1, impl.num_heads, -1)), -1), values


def chunk_tokens(impl: Any, expanded: Geometry, stock_tokens: int) -> int:
    """The most tokens of context to expand at once: stock's number, if that is small enough."""
    block = impl.vllm_config.cache_config.block_size * impl.dcp_world_size
    return min(stock_tokens, max(CHUNK_BYTES // _context_bytes(impl, expanded) // block, 1) * block)


def peak_bytes(impl: Any, expanded: Geometry, new_tokens: int, chunk: int) -> int:
    """The most that a prefill holds at once, its projected queries, keys and values included."""
    size, lse = expanded.dtype.itemsize, 4 * (LSE_LANES.value + 3)
    inputs = size * (2 * expanded.head_dim + impl.qk_nope_head_dim + expanded.v_head_dim)
    results = (size + 4) * expanded.v_head_dim + lse
    rows, rotary = new_tokens * expanded.q_heads, new_tokens * size * impl.qk_rope_head_dim
    keys = max(rows * size * expanded.head_dim, chunk * _context_bytes(impl, expanded))
    return rows * (inputs + results) + rotary + keys


def _context_bytes(impl: Any, expanded: Geometry) -> int:
    """For one token: its latents, their projection, and its whole keys."""
    gathered = impl.kv_lora_rank + (impl.qk_rope_head_dim or impl.kv_lora_rank)
    # A merge of shards holds three more copies, and scaling an FP8 latent four.
    gathered *= 1 + 3 * (impl.dcp_world_size > 1) + 4 * impl.fa_quant_layer
    per_head = impl.qk_nope_head_dim + expanded.v_head_dim + expanded.head_dim
    return (gathered + expanded.q_heads * per_head) * expanded.dtype.itemsize
