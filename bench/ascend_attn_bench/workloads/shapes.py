"""An attention layer as its model states it, and how a deployment turns it into a rank's."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ascend_attn import Geometry
from ascend_attn.layers.mask import CAUSAL, Mask
from ascend_attn.samples import Layer


@dataclass(frozen=True)
class Deployment:
    """What the user chooses when serving a model."""

    tp: int = 1
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    scales: str = "tensor"
    page_size: int = 128
    batch_invariant: bool = False


@dataclass(frozen=True)
class Shape:
    """A layer of the whole model, before tensor parallelism."""

    heads: int
    kv_heads: int
    head_dim: int  # the rank, for a latent cache
    v_head_dim: int | None = None
    rope_dim: int | None = None  # given for a latent (MLA) cache alone
    mask: Mask = CAUSAL
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    cached: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.softcap < math.inf:
            raise ValueError(
                f"softcap must be a positive number, or 0 for none, got {self.softcap}"
            )
        if self.rope_dim is not None and (
            self.softcap or self.alibi or self.sinks or self.mask.sizes()
        ):
            raise ValueError(
                "a latent (MLA) cache takes no softcap, ALiBi, sinks, window or the like"
            )

    def on_rank(self, deployment: Deployment) -> Layer:
        tp = deployment.tp
        # As in vLLM, KV heads are divided among the ranks, or repeated where there are too few.
        if self.heads % tp or max(self.kv_heads, tp) % min(self.kv_heads, tp):
            raise ValueError(
                f"{self.heads} query heads and {self.kv_heads} KV heads "
                f"cannot be divided among {tp} ranks: choose another --tp"
            )
        geometry = Geometry(
            q_heads=self.heads // tp,
            kv_heads=max(self.kv_heads // tp, 1),
            head_dim=self.head_dim,
            page_size=deployment.page_size if self.cached else 0,
            dtype=deployment.dtype,
            kv_dtype=(deployment.kv_dtype if self.cached else None) or deployment.dtype,
            v_head_dim=self.v_head_dim or self.head_dim,
            latent=self.rope_dim is not None,
            rope_dim=self.rope_dim or 0,
            mask=self.mask,
            batch_invariant=deployment.batch_invariant,
        )
        scales = deployment.scales if geometry.quantized else "tensor"
        return Layer(geometry, self.softcap, self.alibi, self.sinks, (scales, scales))


class Model(NamedTuple):
    shapes: tuple[Shape, ...]
    deployment: Deployment = Deployment()  # what serving takes from the checkpoint


def mla_shapes(
    heads: int, rank: int, nope_dim: int, rope_dim: int, v_dim: int
) -> tuple[Shape, ...]:
    """MLA decodes on the latent cache, and prefills on expanded keys and values."""
    return (
        Shape(heads, 1, rank, rope_dim=rope_dim),
        Shape(heads, heads, nope_dim + rope_dim, v_dim, cached=False),
    )
