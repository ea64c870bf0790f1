"""The ways in which serving stacks lay a pair of caches out in memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from ascend_attn.samples.tensors import poison

# NHD and HND: a buffer each. interleaved: each page holds its K block, then its V block.
# padded: the same, with unused memory between pages. fused: each head holds its K, then its V.
LAYOUTS = ("NHD", "HND", "interleaved", "padded", "fused")
_PAGE_PADDING = 48


def lay_out(
    k: Tensor, v: Tensor, layout: str, first_page: int, device: torch.device | str
) -> tuple[Tensor, Tensor]:
    """Caches [pages, page_size, kv_heads, dim], holding k and v from `first_page` on."""

    def placed(pages: Tensor) -> Tensor:  # the pages before are never touched, so they cost nothing
        shape = (first_page + len(pages), *pages.shape[1:])
        buffer = torch.empty(shape, dtype=pages.dtype, device=device)
        buffer[first_page:] = pages.contiguous()
        return buffer

    if layout == "NHD" or k.dtype != v.dtype:  # caches of two types share no buffer
        return placed(k), placed(v)
    if layout == "HND":
        return placed(k.transpose(1, 2)).transpose(1, 2), placed(v.transpose(1, 2)).transpose(1, 2)
    if layout == "fused":
        buffer = placed(torch.cat([k, v], -1))
        return buffer[..., : k.shape[-1]], buffer[..., k.shape[-1] :]
    if layout in ("interleaved", "padded"):
        return _interleave(k, v, _PAGE_PADDING if layout == "padded" else 0, placed)
    raise ValueError(f"unknown layout {layout!r}: choose one of {', '.join(LAYOUTS)}")


def _interleave(
    k: Tensor, v: Tensor, padding: int, placed: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    blocks = [k.flatten(1), v.flatten(1), poison(len(k), padding, dtype=k.dtype)]
    k_block, v_block, _ = placed(torch.cat(blocks, 1)).split([b.shape[1] for b in blocks], 1)
    return k_block.unflatten(1, k.shape[1:]), v_block.unflatten(1, v.shape[1:])
