"""A sample that is quick to make at any size, with a step's new keys and values."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ascend_attn
from ascend_attn.samples import Layer, Sample
from ascend_attn.samples.tensors import int32
from ascend_attn_bench.workloads.batches import Batch

QUANTIZED_SPREAD = 32  # the standard deviation of a quantised cache's stored values


class Written(NamedTuple):
    """The positional arguments of the cache write."""

    key: Tensor
    value: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor


class Inputs(Sample):
    """Its values are drawn on the device, and none is poisoned. On "meta" they take no memory."""

    def __init__(self, layer: Layer, batch: Batch, device: str = "meta") -> None:
        self.layer, self.batch, g = layer, batch, layer.geometry
        super().__init__(g, batch.as_requests(g.page_size), device=device, **layer.options())
        self.descales = {name: self.arguments[name] for name in layer.descales()}
        self.out = self.q.new_full((batch.tokens, g.q_heads, g.v_head_dim), torch.nan)

    def attend(self, plan: ascend_attn.Plan | None = None, **extra: Any) -> Any:
        return self.run(out=self.out, plan=plan, **extra)

    @functools.cached_property
    def written(self) -> Written:
        size = self.geometry.page_size
        slots = [
            pages[position // size] * size + position % size
            for pages, (queries, keys) in zip(self.paging.table, self.batch.requests, strict=True)
            for position in range(keys - queries, keys)
        ]
        key, value = (self._random(len(slots), *cache.shape[2:]) for cache in (self.k, self.v))
        return Written(key, value, self.k, self.v, int32(slots).to(self.index_device))

    @property
    def write(self) -> Callable[[], None]:
        """The cache write, with its arguments made beforehand."""
        return functools.partial(ascend_attn.reshape_and_cache, *self.written, **self.descales)

    def _queries(self, gain: float) -> Tensor:
        g = self.geometry
        return self._random(self.batch.tokens, g.q_heads, g.head_dim + g.rope_dim)

    def _keys_and_values(self) -> tuple[Tensor, ...]:
        g = self.geometry
        outer = (self.paging.count, g.page_size) if g.paged else (sum(self.batch.kv_lens),)
        parts = []
        for dim, dtype, _ in self._stored:
            part = self._random(*outer, g.kv_heads, dim)
            if dtype.itemsize == 1:
                part.mul_(QUANTIZED_SPREAD).clamp_(-127, 127)
            parts.append(part.to(dtype))
        return tuple(parts)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.geometry.dtype, device=self.device)
