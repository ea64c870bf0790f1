"""Opt-in checks of the values on the device, for tests and debugging.

The kernels stay inside their tensors whatever these values are, but cannot report a bad one.
These functions can. They wait for the device, so they do not belong in a graph or a hot path.
"""

import torch
from torch import Tensor

from ascend_attn.layers.mask import MAX_CONTEXT
from ascend_attn.layers.shard import WHOLE, Shard


def validate_paged(
    q: Tensor,
    k_cache: Tensor,
    *,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    block_table: Tensor,
    shard: tuple[int, ...] = WHOLE,
) -> None:
    """Raise ValueError at the first bad value for `paged_attention` or `mla_attention`."""
    lengths, table = seqused_k.cpu(), block_table.cpu()[: len(seqused_k)]
    pages, page_size = k_cache.shape[:2]
    capacity = table.shape[1] * page_size
    _require("seqused_k", lengths, lengths >= 0, "a length cannot be negative")
    live = _live_rows(cu_seqlens_q.cpu(), lengths > 0, len(q))
    held = Shard.checked(shard).held(lengths.long())
    why = f"the block table's {table.shape[1]} pages of {page_size} hold {capacity} tokens"
    _require("seqused_k", lengths, ~live | (held <= capacity), why)
    _require_short("seqused_k", lengths, live)
    used = live[:, None] & (torch.arange(table.shape[1]) * page_size < held[:, None])
    exists = (table >= 0) & (table < pages)
    _require("block_table", table, ~used | exists, f"the cache has pages 0 to {pages - 1}")


def validate_varlen(q: Tensor, k: Tensor, *, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> None:
    """Raise ValueError at the first bad value for `varlen_attention`."""
    offsets = cu_seqlens_k.cpu().long()  # a difference of two int32 values can overflow
    live = _live_rows(cu_seqlens_q.cpu(), offsets.diff() > 0, len(q))
    _require_inside("cu_seqlens_k", offsets, live, "k", len(k))
    _require_short("cu_seqlens_k.diff()", offsets.diff(), live)


def validate_slots(slot_mapping: Tensor, k_cache: Tensor) -> None:
    """Raise ValueError at the first bad slot for `reshape_and_cache`."""
    slots, count = slot_mapping.cpu().long(), k_cache.shape[0] * k_cache.shape[1]
    why = f"the cache has slots 0 to {count - 1}, and -1 skips a token"
    _require("slot_mapping", slots, (slots >= -1) & (slots < count), why)
    ordered, tokens = slots.sort(stable=True)
    unique = torch.ones_like(slots, dtype=torch.bool)
    unique[tokens[1:]] = (ordered.diff() != 0) | (ordered[1:] < 0)
    _require("slot_mapping", slots, unique, "an earlier token has the same slot")


def _live_rows(offsets: Tensor, has_keys: Tensor, tokens: int) -> Tensor:
    """Which rows have queries and keys. Only padding may have offsets that fall back."""
    offsets = offsets[: len(has_keys) + 1].long()
    live = has_keys & (offsets.diff() > 0)
    _require_inside("cu_seqlens_q", offsets, live, "q", tokens)
    taken = torch.where(live, offsets[1:], 0).cummax(0).values
    apart = torch.ones_like(live)
    apart[1:] = ~live[1:] | (offsets[1:-1] >= taken[:-1])
    _require("cu_seqlens_q", offsets, apart, "that token belongs to an earlier row")
    return live


def _require_inside(name: str, offsets: Tensor, live: Tensor, tensor: str, tokens: int) -> None:
    pad = torch.nn.functional.pad
    used = pad(live, (0, 1)) | pad(live, (1, 0))
    inside = (offsets >= 0) & (offsets <= tokens)
    _require(name, offsets, ~used | inside, f"{tensor} has {tokens} tokens")


def _require_short(name: str, lengths: Tensor, live: Tensor) -> None:
    _require(name, lengths, ~live | (lengths <= MAX_CONTEXT), f"the limit is {MAX_CONTEXT} keys")


def _require(name: str, values: Tensor, good: Tensor, why: str) -> None:
    if not good.all():
        at = (~good).nonzero()[0].tolist()
        raise ValueError(f"{name}{at} is {values[tuple(at)].item()}, but {why}")
