"""Each operation in plain PyTorch, with the kernels' signatures. For checking, never for serving.

The arithmetic is float32, or float64 if the queries are. Only keys that some query of their
sequence can see are read, so the rest of a cache may hold anything. A user's own
functions run in Triton, in float32.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_attn.device.modify import modify
from ascend_attn.layers.mask import Mask
from ascend_attn.layers.shard import WHOLE, Shard
from ascend_attn.mods import NO_MODS, Mods

Scale = float | Tensor | None
# Keys and values [tokens, kv_heads, dim] at the given positions of a row's sequence.
_Fetch = Callable[[int, Tensor], tuple[Tensor, Tensor]]
_SCORES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class _Rules:
    softmax_scale: float | None
    mask: Mask
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    mods: Mods = NO_MODS
    mod_tensors: Sequence[Tensor] = ()

    def logits(self, q: Tensor, k: Tensor, row: int, queries: Tensor, keys: Tensor) -> Tensor:
        """[q_heads, queries, keys]."""
        scale = q.shape[-1] ** -0.5 if self.softmax_scale is None else self.softmax_scale
        grouped = q.unflatten(1, (k.shape[1], -1))
        scores = scale * torch.einsum("qhgd,khd->hgqk", grouped, k).flatten(0, 1)
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        if self.alibi_slopes is not None:
            distance = (keys - queries[:, None]).abs()
            slopes = self.alibi_slopes[row] if self.alibi_slopes.dim() == 2 else self.alibi_slopes
            scores = scores - slopes.to(q)[:, None, None] * distance
        if any(self.mods):
            scores = modify(scores, row, queries, keys, self.mods, self.mod_tensors)
        return scores.masked_fill(~self.mask.sees(queries[:, None], keys), -torch.inf)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, row: int, queries: Tensor, keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = self.logits(q, k, row, queries, keys)
        lse = logits.logsumexp(-1)
        if self.sinks is not None:
            lse = torch.logaddexp(lse, self.sinks.to(q)[:, None])
        weights = _weight(logits, lse[..., None]).unflatten(0, (v.shape[1], -1))
        return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2), lse


def _weight(logit: Tensor, lse: Tensor) -> Tensor:
    return torch.where(logit == -torch.inf, 0, (logit - lse).exp())


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _query_blocks(offsets: Tensor, lengths: Tensor, heads: int) -> Iterator[tuple[int, ...]]:
    """(row, kv_len, first token, end token, first position) for pieces of each live sequence."""
    bounds = offsets.tolist()
    for row, kv_len in enumerate(lengths.tolist()):
        if kv_len > 0:
            end, step = bounds[row + 1], max(1, _SCORES_AT_ONCE // (kv_len * heads))
            for first in range(bounds[row], end, step):
                yield row, kv_len, first, min(first + step, end), kv_len - (end - first)


def _attention(
    q: Tensor, v_dim: int, offsets: Tensor, lengths: Tensor, fetch: _Fetch, rules: _Rules
) -> tuple[Tensor, Tensor]:
    wide, shard = _wide(q), rules.mask.shard
    out = wide.new_zeros(*q.shape[:2], v_dim)
    lse = wide.new_full((q.shape[1], q.shape[0]), -torch.inf)
    for row, kv_len, first, end, position in _query_blocks(offsets, lengths, q.shape[1]):
        queries = torch.arange(position, position + end - first, device=q.device)
        keys = torch.arange(shard.held(kv_len), device=q.device)
        keys = keys[rules.mask.sees(queries[:, None], shard.position(keys)).any(0)]
        k, v = (tensor.to(wide) for tensor in fetch(row, keys))
        out[first:end], lse[:, first:end] = rules.attend(
            wide[first:end], k, v, row, queries, shard.position(keys)
        )
    return out.to(q.dtype), lse


def _deliver(values: Tensor, lse: Tensor, out: Tensor | None, with_lse: bool) -> Any:
    values = values if out is None else out.copy_(values)
    return (values, lse) if with_lse else values


def _read(cache: Tensor, pages: Tensor, positions: Tensor) -> Tensor:
    page_size = cache.shape[1]
    return _wide(cache[pages[positions // page_size].long(), positions % page_size])


def _per_channel(descale: Scale, like: Tensor) -> Tensor:
    """Any form of scale, shaped to multiply [tokens, kv_heads, dim]."""
    scale = torch.as_tensor(1.0 if descale is None else descale).to(like)
    return scale[:, None] if scale.dim() == 1 else scale


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    block_table: Tensor,
    softmax_scale: float | None = None,
    causal: bool = True,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    mod_tensors: Sequence[Tensor] = (),
    k_descale: Scale = None,
    v_descale: Scale = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    plan: object = None,
    **mask: Any,
) -> Any:
    def fetch(row: int, keys: Tensor) -> tuple[Tensor, Tensor]:
        k, v = _read(k_cache, block_table[row], keys), _read(v_cache, block_table[row], keys)
        return k * _per_channel(k_descale, k), v * _per_channel(v_descale, v)

    mods = Mods(score_mod, mask_mod, mask.get("key_bounds")), mod_tensors
    rules = _Rules(softmax_scale, Mask(causal, **mask), softcap, alibi_slopes, sinks, *mods)
    result = _attention(q, v_cache.shape[-1], cu_seqlens_q, seqused_k, fetch, rules)
    return _deliver(*result, out, return_softmax_lse)


def mla_attention(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_cache: Tensor,
    pe_cache: Tensor,
    *,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    block_table: Tensor,
    softmax_scale: float,
    causal: bool = True,
    shard: tuple[int, ...] = WHOLE,
    kv_descale: Scale = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    plan: object = None,
) -> Any:
    def fetch(row: int, keys: Tensor) -> tuple[Tensor, Tensor]:
        latent = _read(kv_cache, block_table[row], keys)
        latent = latent * _per_channel(kv_descale, latent)
        return torch.cat([latent, _read(pe_cache, block_table[row], keys)], -1), latent

    q = torch.cat([q_nope, q_pe], -1)
    rules = _Rules(softmax_scale, Mask(causal, shard=Shard.checked(shard)))
    result = _attention(q, kv_cache.shape[-1], cu_seqlens_q, seqused_k, fetch, rules)
    return _deliver(*result, out, return_softmax_lse)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    mod_tensors: Sequence[Tensor] = (),
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    plan: object = None,
    **mask: Any,
) -> Any:
    def fetch(row: int, keys: Tensor) -> tuple[Tensor, Tensor]:
        return k[cu_seqlens_k[row] + keys], v[cu_seqlens_k[row] + keys]

    mods = Mods(score_mod, mask_mod, mask.get("key_bounds")), mod_tensors
    rules = _Rules(softmax_scale, Mask(causal, **mask), softcap, alibi_slopes, sinks, *mods)
    result = _attention(q, v.shape[-1], cu_seqlens_q, cu_seqlens_k.long().diff(), fetch, rules)
    return _deliver(*result, out, return_softmax_lse)


def quantize(values: Tensor, descale: Scale, dtype: torch.dtype) -> Tensor:
    """[..., kv_heads, dim] as a cache of `dtype` stores it: rounded to nearest, and saturated."""
    if dtype.itemsize > 1:
        return values.to(dtype)
    scaled = values.float() / _per_channel(descale, values.float())
    if dtype == torch.int8:
        return scaled.round().clamp(-128, 127).to(dtype)
    return scaled.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    *,
    k_descale: Scale = None,
    v_descale: Scale = None,
) -> None:
    pages, page_size = k_cache.shape[:2]
    (tokens,) = torch.where((slot_mapping >= 0) & (slot_mapping.long() < pages * page_size))
    slots = slot_mapping[tokens].long()
    for new, cache, descale in ((key, k_cache, k_descale), (value, v_cache, v_descale)):
        cache[slots // page_size, slots % page_size] = quantize(new[tokens], descale, cache.dtype)


def merge_attn_states(
    out_a: Tensor,
    lse_a: Tensor,
    out_b: Tensor,
    lse_b: Tensor,
    *,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
) -> Any:
    # Other libraries mark a row without keys by either infinity.
    lse_a, lse_b = (lse.masked_fill(lse == torch.inf, -torch.inf) for lse in (lse_a, lse_b))
    total = torch.logaddexp(lse_a.to(_wide(out_a)), lse_b.to(_wide(out_b)))

    def share(part: Tensor, lse: Tensor) -> Tensor:  # a part that saw no key may hold anything
        empty = (lse == -torch.inf).T[..., None]
        return torch.where(empty, 0, _wide(part) * _weight(lse, total).T[..., None])

    merged = (share(out_a, lse_a) + share(out_b, lse_b)).to(out_a.dtype)
    return _deliver(merged, total, out, return_softmax_lse)
