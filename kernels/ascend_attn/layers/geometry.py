"""What a plan depends on: the shape of a layer and the keys that its queries may see."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ascend_attn.arguments import check_integer
from ascend_attn.layers.mask import CAUSAL, Mask
from ascend_attn.layers.shard import WHOLE

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
QUANTIZED_DTYPES = (torch.int8, torch.float8_e4m3fn)
MAX_HEAD_DIM = 512


@dataclass(frozen=True, init=False)
class Geometry:
    """Layers of equal geometry share one plan. Anything unsupported raises ValueError."""

    q_heads: int
    kv_heads: int
    head_dim: int
    page_size: int  # 0 for keys and values that are not paged
    dtype: torch.dtype
    kv_dtype: torch.dtype
    v_head_dim: int
    latent: bool  # MLA: one cache holds keys and values
    rope_dim: int  # MLA: the width of the rotary keys
    mask: Mask
    batch_invariant: bool

    def __init__(
        self, q_heads: int, kv_heads: int, head_dim: int, page_size: int, dtype: torch.dtype,
        kv_dtype: torch.dtype | None = None, v_head_dim: int | None = None,
        latent: bool = False, rope_dim: int = 0,
        *, mask: Mask = CAUSAL, batch_invariant: bool = False, **mask_fields: Any,
    ) -> None:  # fmt: skip
        """Fields of the mask, such as `causal`, may be given as keywords of their own."""
        sizes = dict(q_heads=q_heads, kv_heads=kv_heads, head_dim=head_dim, page_size=page_size)
        sizes.update(v_head_dim=head_dim if v_head_dim is None else v_head_dim, rope_dim=rope_dim)
        vars(self).update(
            {name: check_integer(name, size) for name, size in sizes.items()},
            dtype=dtype,
            kv_dtype=kv_dtype or dtype,
            latent=bool(latent),
            mask=replace(mask, **mask_fields),
            batch_invariant=bool(batch_invariant),
        )
        self._check_sizes()
        self._check_types()

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.q_heads // self.kv_heads

    @property
    def paged(self) -> bool:
        return self.page_size > 0

    @property
    def quantized(self) -> bool:
        return self.kv_dtype in QUANTIZED_DTYPES

    @property
    def ragged(self) -> bool:
        """Whether rows of queries end within a DMA's block, so that they cannot be gathered."""
        return bool(self.head_dim % 16 or self.rope_dim % 16)

    def keywords(self) -> dict[str, Any]:
        """Flat arguments from which `Geometry` makes this one again."""
        return {name: v for name, v in vars(self).items() if name != "mask"} | vars(self.mask)

    def _check_sizes(self) -> None:
        if min(self.q_heads, self.kv_heads) < 1 or self.q_heads % self.kv_heads:
            raise ValueError(
                f"query heads must be a positive multiple of KV heads, "
                f"got {self.q_heads} and {self.kv_heads}"
            )
        for name, least in (("head_dim", 1), ("v_head_dim", 1), ("rope_dim", 0)):
            size = getattr(self, name)
            if not least <= size <= MAX_HEAD_DIM:
                raise ValueError(f"{name} must be from {least} to {MAX_HEAD_DIM}, got {size}")
        if self.page_size < 0 or self.page_size % 16:
            raise ValueError(f"page size must be a multiple of 16, got {self.page_size}")
        if self.latent and (self.kv_heads != 1 or self.v_head_dim != self.head_dim):
            raise ValueError(
                f"a latent cache has one head for keys and values, got {self.kv_heads} heads "
                f"of sizes {self.head_dim} and {self.v_head_dim}"
            )
        if self.rope_dim and not self.latent:
            raise ValueError(f"rope_dim is for latent caches alone, got {self.rope_dim}")
        if self.mask.shard != WHOLE and (not self.latent or self.mask.sizes()):
            raise ValueError(
                f"shard is for latent caches with no window or the like, got {self.mask.shard}"
            )

    def _check_types(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {DTYPES}, got {self.dtype}")
        quantized = (torch.float8_e4m3fn,) if self.latent else QUANTIZED_DTYPES
        allowed = (self.dtype, *quantized) if self.paged else (self.dtype,)
        if self.kv_dtype not in allowed:
            raise ValueError(
                f"the dtype of keys and values must be one of {allowed}, got {self.kv_dtype}"
            )
