"""The geometry of one of vLLM's layers, and its plan, sized for the largest step."""

import functools
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionType

from ascend_attn import Geometry, Plan
from ascend_attn.arguments import check_chip_reads
from ascend_attn.chips import current_chip
from ascend_attn.planning.workspace import new_workspace
from ascend_attn.samples import Layer
from ascend_attn_vllm.selection import BACK_TO_STOCK

# A worker runs all its attention on one stream, draft models and micro-batches included.
_shared_workspace = functools.cache(new_workspace)


def max_tokens(vllm_config: Any) -> int:
    largest_bucket = vllm_config.compilation_config.max_cudagraph_capture_size or 0
    return max(vllm_config.scheduler_config.max_num_batched_tokens, largest_bucket)


def max_rows(vllm_config: Any) -> int:
    """Prefill context parallelism gives a rank two pieces of each prompt, and a row of padding."""
    requests = vllm_config.scheduler_config.max_num_seqs
    return 2 * requests + 1 if splits_prompts(vllm_config) else requests


def splits_prompts(vllm_config: Any) -> bool:
    return vllm_config.parallel_config.prefill_context_parallel_size > 1


def new_plan(
    geometry: Geometry,
    vllm_config: Any,
    device: torch.device,
    workspace: torch.Tensor | None = None,
) -> Plan:
    return Plan(
        geometry,
        max_rows=max_rows(vllm_config),
        max_tokens=max_tokens(vllm_config),
        device=device,
        workspace=_shared_workspace(device) if workspace is None else workspace,
    )


def is_decoder(layer: Any) -> bool:
    """As opposed to an encoder's layer, or cross attention."""
    return getattr(layer, "attn_type", AttentionType.DECODER) == AttentionType.DECODER


def starts_causal(layer: Any, vllm_config: Any) -> bool:
    """A speculator may yet ask for the other mask."""
    return is_decoder(layer) and not vllm_config.attention_config.use_non_causal


def geometry_of(layer: Any, page_size: int, stored: torch.dtype | None, causal: bool) -> Geometry:
    try:
        geometry = layer.impl.geometry(layer, page_size, stored, causal)
        check_chip_reads(geometry.kv_dtype, current_chip())
    except ValueError as error:
        name = layer.layer_name
        raise ValueError(
            f"ascend-attn cannot serve {name}: {error}. Change that, or {BACK_TO_STOCK}."
        ) from error
    return geometry


def first_geometry(layer: Any, vllm_config: Any) -> Geometry:
    """The one that the layer's builder will start with, on a platform with one page size."""
    [page_size] = layer.get_attn_backend().get_supported_kernel_block_sizes()
    stored = getattr(layer, "kv_cache_torch_dtype", None)  # an MLA layer has no such choice
    return geometry_of(layer, page_size, stored, starts_causal(layer, vllm_config))


def kind_of(layer: Any, geometry: Geometry) -> Layer:
    """With the options of its attention call."""
    return Layer.of(geometry, **layer.impl.options(layer, geometry))
