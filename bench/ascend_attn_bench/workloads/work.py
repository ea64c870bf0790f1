"""The least that any implementation must do for a workload, counted from its lengths."""

from dataclasses import dataclass

import numpy as np
import torch

from ascend_attn.device.modify import user_bounds
from ascend_attn.samples import Layer
from ascend_attn.samples.batch import Paging
from ascend_attn_bench.workloads.catalog import Workload


@dataclass(frozen=True)
class Work:
    flops: int = 0  # of both matrix products, for unmasked pairs of query and key alone
    bytes: int = 0  # each visible key and value once, the queries and the output
    kv_bytes: int = 0
    pages: int = 0  # the distinct pages that hold a visible key
    page_bytes: int = 0


def work_of(workload: Workload) -> Work:
    g, batch = workload.layer.geometry, workload.batch
    channels = g.kv_heads * (g.head_dim + (g.rope_dim if g.latent else g.v_head_dim))
    token_bytes = (channels - g.rope_dim) * g.kv_dtype.itemsize + g.rope_dim * g.dtype.itemsize
    if workload.operation == "plan":
        return Work()
    if workload.operation == "write":
        return Work(bytes=batch.tokens * (channels * g.dtype.itemsize + token_bytes))

    spans = _visible(workload.layer, batch.requests)
    pairs = sum(int((last + 1 - first).clip(0).sum()) for first, last in spans)
    reach = [(int(first[0]), int(last[-1]) + 1) for first, last in spans]
    if g.paged:
        table = Paging(batch.as_requests(g.page_size), g.page_size, 0).table
        pages = _keys_per_page(reach, table, g.page_size)
        keys = sum(pages.values())
    else:
        pages, keys = {}, sum(end - start for start, end in reach)
    row = g.q_heads * (g.head_dim + g.rope_dim + g.v_head_dim)
    return Work(
        flops=2 * pairs * row,
        bytes=keys * token_bytes + batch.tokens * row * g.dtype.itemsize,
        kv_bytes=keys * token_bytes,
        pages=len(pages),
        page_bytes=len(pages) * g.page_size * token_bytes,
    )


def _visible(layer: Layer, requests: list[tuple[int, int]]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For the queries of each request, their first and last keys among those that it holds."""
    mask, tensors, spans = layer.geometry.mask, layer.mod_tensors(requests), []
    bounds = {(q, k): mask.bounds(np.arange(k - q, k), k) for q, k in set(requests)}
    for row, (queries, keys) in enumerate(requests):
        first, last = bounds[queries, keys]
        if mask.key_bounds:
            own = user_bounds(mask.key_bounds, row, torch.arange(keys - queries, keys), tensors)
            first, last = np.maximum(first, own[0].numpy()), np.minimum(last, own[1].numpy())
        spans.append((mask.shard.held(first), mask.shard.held(last + 1) - 1))
    return spans


def _keys_per_page(
    reach: list[tuple[int, int]], table: list[list[int]], size: int
) -> dict[int, int]:
    return {
        pages[index]: min(end, (index + 1) * size) - max(start, index * size)
        for (start, end), pages in zip(reach, table, strict=True)
        for index in range(start // size, -(-end // size))
    }
