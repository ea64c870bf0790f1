"""Reads the geometry of an attention call from its tensors, which must agree with each other."""

import functools
from typing import Any

import numpy as np
import torch

from ascend_attn.arguments import check_rank, check_tensor
from ascend_attn.layers.geometry import Geometry
from ascend_attn.layers.mask import Mask

_ROWS = ("tokens", "heads", "dim")
_CACHE = ("pages", "page_size", "kv_heads", "dim")
_geometry = functools.lru_cache(maxsize=256)(Geometry)
_mask = functools.lru_cache(maxsize=256)(Mask)


def mask(causal: bool, others: dict[str, Any]) -> Mask:
    hashable = {n: tuple(v) if isinstance(v, list | np.ndarray) else v for n, v in others.items()}
    return _mask(bool(causal), **hashable)


def paged_geometry(
    q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, mask: Mask, batch_invariant: bool
) -> Geometry:
    check_rank("q", q, _ROWS)
    check_rank("k_cache", k_cache, _CACHE)
    check_rank("v_cache", v_cache, _CACHE)
    _, page_size = _pages("k_cache", k_cache)
    return _checked_geometry(
        q, ("k_cache", k_cache), ("v_cache", v_cache), page_size, mask, batch_invariant
    )


def varlen_geometry(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Mask, batch_invariant: bool
) -> Geometry:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_rank(name, tensor, _ROWS)
    return _checked_geometry(q, ("k", k), ("v", v), 0, mask, batch_invariant)


def latent_geometry(
    q_nope: torch.Tensor,
    q_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    pe_cache: torch.Tensor,
    mask: Mask,
    batch_invariant: bool,
) -> Geometry:
    check_rank("q_nope", q_nope, _ROWS)
    check_rank("q_pe", q_pe, _ROWS)
    check_rank("kv_cache", kv_cache, _CACHE)
    tokens, heads, rank = q_nope.shape
    pages, page_size = _pages("kv_cache", kv_cache)
    rope = q_pe.shape[2]
    geometry = _geometry(
        *(heads, 1, rank, page_size, q_nope.dtype, kv_cache.dtype),
        latent=True,
        rope_dim=rope,
        mask=mask,
        batch_invariant=bool(batch_invariant),
    )
    for name, tensor, shape in (
        ("q_nope", q_nope, (tokens, heads, rank)),
        ("q_pe", q_pe, (tokens, heads, rope)),
        ("kv_cache", kv_cache, (pages, page_size, 1, rank)),
        ("pe_cache", pe_cache, (pages, page_size, 1, rope)),
    ):
        dtype = geometry.kv_dtype if name == "kv_cache" else geometry.dtype
        check_tensor(name, tensor, shape, (dtype,), q_nope.device)
    return geometry


def check_planned(planned: Geometry, geometry: Geometry) -> None:
    if planned != geometry:
        called = geometry.keywords()
        differences = ", ".join(
            f"{name}={value} but the call has {called[name]}"
            for name, value in planned.keywords().items()
            if value != called[name]
        )
        raise ValueError(f"the plan is for another geometry: it has {differences}")


def _pages(name: str, cache: torch.Tensor) -> tuple[int, int]:
    pages, page_size, _, _ = cache.shape
    if not pages or not page_size:
        raise ValueError(f"{name} is empty: it has shape {tuple(cache.shape)}")
    return pages, page_size


def _checked_geometry(
    q: torch.Tensor,
    keys: tuple[str, torch.Tensor],
    values: tuple[str, torch.Tensor],
    page_size: int,
    mask: Mask,
    batch_invariant: bool,
) -> Geometry:
    _, q_heads, dim = q.shape
    *outer, kv_heads, _ = keys[1].shape
    kv_dtype, v_dim, device = keys[1].dtype, values[1].shape[-1], q.device
    geometry = _geometry(
        *(q_heads, kv_heads, dim, page_size, q.dtype, kv_dtype, v_dim),
        mask=mask,
        batch_invariant=bool(batch_invariant),
    )
    check_tensor("q", q, q.shape, (q.dtype,), device)
    check_tensor(*keys, (*outer, kv_heads, dim), (kv_dtype,), device)
    check_tensor(*values, (*outer, kv_heads, v_dim), (kv_dtype,), device)
    return geometry
