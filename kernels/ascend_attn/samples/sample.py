"""One attention call on random tensors, and its answer."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import ascend_attn
from ascend_attn import Geometry, Plan, reference
from ascend_attn.runtime import device_type
from ascend_attn.samples.batch import Arrangement, Paging, Request, query_offsets
from ascend_attn.samples.compare import result_mismatch
from ascend_attn.samples.layer import Layer
from ascend_attn.samples.layouts import lay_out
from ascend_attn.samples.tensors import int32, moved, normal, poison

_UNPAGED = 64  # without a cache, keys are still made up this many at a time
PLAIN = Arrangement()


class Sample:
    """`operation(*tensors, **arguments)` is the call: paged, MLA or varlen, as the geometry says.

    `requests` are Requests or (q_len, kv_len) pairs, and `options` further keyword arguments of
    the call, such as those from `Layer.options`. A token's values depend on `seed`, its
    request's name and its position alone.
    """

    def __init__(
        self,
        geometry: Geometry,
        requests: Iterable[tuple[Any, ...]],
        arrangement: Arrangement = PLAIN,
        *,
        q_gain: float = 1.0,
        seed: int = 0,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> None:
        self.geometry, self.arrangement, self.seed = geometry, arrangement, seed
        self.device = torch.device(device or device_type())
        # Beside meta tensors, the lengths and the plan are real wherever the planner can run.
        self.index_device = "cpu" if device_type() == "cpu" else self.device
        rows = enumerate(Request(*request) for request in requests)
        self.requests = [r._replace(name=row) if r.name is None else r for row, r in rows]
        held = [r._replace(kv_len=geometry.mask.shard.held(r.kv_len)) for r in self.requests]
        self.paging = Paging(held, geometry.page_size or _UNPAGED, arrangement.page_order)
        self.arguments = self._masking() | Layer(geometry).options() | options
        self.arguments |= self._indices()
        if "mod_tensors" not in options:
            made = Layer.of(geometry, **options).mod_tensors([r[:2] for r in self.requests])
            self.arguments |= {"mod_tensors": made} if made else {}
        self.q = self._queries(q_gain)
        self.k, self.v = self._keys_and_values()
        self.arguments = {n: moved(value, self.index_device) for n, value in self.arguments.items()}

    @property
    def operation(self) -> str:
        if self.geometry.latent:
            return "mla_attention"
        return "paged_attention" if self.geometry.paged else "varlen_attention"

    @property
    def softmax_scale(self) -> float:
        """The usual one, which MLA must be given and the other operations take by default."""
        return (self.geometry.head_dim + self.geometry.rope_dim) ** -0.5

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The positional arguments. With MLA, k is the latent cache and v the rope cache."""
        return self._positional(self.q, self.k, self.v)

    def run(self, **arguments: Any) -> Any:
        """Call the kernels."""
        return getattr(ascend_attn, self.operation)(*self.tensors, **self.arguments | arguments)

    def plan(self, **settings: Any) -> Plan:
        """A plan for this batch. `settings` go to Plan."""
        settings = {"max_rows": len(self.requests), "max_tokens": len(self.q)} | settings
        return self.refresh(Plan(self.geometry, device=self.index_device, **settings))

    def refresh(self, plan: Plan) -> Plan:
        given = self.arguments
        lengths = given["seqused_k" if self.geometry.paged else "cu_seqlens_k"]
        batch = given["cu_seqlens_q"], lengths, given.get("block_table"), len(self.q)
        plan.refresh(*batch, mod_tensors=given.get("mod_tensors", ()))
        return plan

    @functools.cached_property
    def expected(self) -> tuple[Tensor, Tensor]:
        """Output and log-sum-exp in float64, computed on the CPU when first asked for."""
        arguments = {name: moved(value, "cpu") for name, value in self.arguments.items()}
        first = self.arrangement.first_page if self.geometry.paged else 0
        if first:
            arguments["block_table"] = arguments["block_table"] - first
        tensors = self._positional(
            self.q.cpu().double(), self.k[first:].cpu(), self.v[first:].cpu()
        )
        return getattr(reference, self.operation)(*tensors, **arguments, return_softmax_lse=True)

    def mismatch(self, out: Tensor, lse: Tensor | None = None) -> str | None:
        """What is wrong with a result, or None."""
        return result_mismatch(out, lse, self.expected, self.geometry.dtype)

    def tokens_of(self, row: int) -> slice:
        first = sum(request.q_len for request in self.requests[:row])
        return slice(first, first + self.requests[row].q_len)

    def _positional(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        rank = self.geometry.head_dim
        return (q[..., :rank], q[..., rank:], k, v) if self.geometry.latent else (q, k, v)

    def _masking(self) -> dict[str, Any]:
        g = self.geometry
        mask = {"causal": g.mask.causal, "shard": g.mask.shard} if g.latent else vars(g.mask)
        scale = {"softmax_scale": self.softmax_scale} if g.latent else {}
        return mask | scale | {"batch_invariant": g.batch_invariant}

    def _queries(self, gain: float) -> Tensor:
        g, tokens = self.geometry, sum(request.q_len for request in self.requests)
        heads = g.q_heads + (2 * g.kv_heads if self.arrangement.fused_q else 0)
        dim = g.head_dim + g.rope_dim
        q = poison(tokens + self.arrangement.pad_tokens, heads, dim, dtype=g.dtype)
        for row, request in enumerate(self.requests):
            positions = (
                range(request.kv_len - request.q_len, request.kv_len) if request.live else ()
            )
            for token, position in enumerate(positions, self.tokens_of(row).start):
                seed = [self.seed, 0, request.name or 0, position]
                q[token, : g.q_heads] = gain * normal(seed, g.q_heads, dim)
        return q.to(self.device)[:, : g.q_heads]

    @property
    def _stored(self) -> list[tuple[int, torch.dtype, Any]]:
        """The width, the type and the scale of each cache."""
        g, scale = self.geometry, self.arguments.get
        if g.latent:
            return [(g.head_dim, g.kv_dtype, scale("kv_descale")), (g.rope_dim, g.dtype, None)]
        keys, values = scale("k_descale"), scale("v_descale")
        return [(g.head_dim, g.kv_dtype, keys), (g.v_head_dim, g.kv_dtype, values)]

    def _keys_and_values(self) -> tuple[Tensor, ...]:
        g, how, caches = self.geometry, self.arrangement, []
        for part, (dim, dtype, descale) in enumerate(self._stored, 1):
            shape = (g.kv_heads, dim)
            cache = poison(self.paging.count, g.page_size or _UNPAGED, *shape, dtype=dtype)
            for name, tokens in self.paging.filled.items():
                values = normal([self.seed, part, *name], tokens, *shape)
                cache[self.paging.page[name], :tokens] = reference.quantize(values, descale, dtype)
            caches.append(cache)
        if g.paged:
            return lay_out(caches[0], caches[1], how.layout, how.first_page, self.device)
        # Each row's keys after those of the row before, and then a poisoned token.
        slots = [
            pages[j // _UNPAGED] * _UNPAGED + j % _UNPAGED if request.live else 0
            for request, pages in zip(self.requests, self.paging.table, strict=True)
            for j in range(request.kv_len)
        ]
        k, v = (part.flatten(0, 1)[[*slots, 0]][None] for part in caches)
        return tuple(part[0] for part in lay_out(k, v, how.layout, 0, self.device))

    def _indices(self) -> dict[str, Tensor]:
        g, how, lengths = self.geometry, self.arrangement, [r.kv_len for r in self.requests]
        indices = {"cu_seqlens_q": int32(query_offsets(self.requests, how.pad_offsets))}
        if not g.paged:
            return indices | {"cu_seqlens_k": int32([0, *itertools.accumulate(lengths)])}
        table = int32(self.paging.table)
        for row, request in enumerate(self.requests if how.freed_pages else ()):
            first, _ = g.mask.bounds(max(0, request.kv_len - request.q_len), request.kv_len)
            table[row, : first // g.page_size] = 0
        return indices | {"seqused_k": int32(lengths), "block_table": table + how.first_page}
