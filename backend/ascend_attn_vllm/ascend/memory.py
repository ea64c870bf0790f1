"""Shows vLLM's profile run the memory that we will hold, so that the KV cache leaves room for it.

That run comes before any builder exists and skips attention, so it would see none of it.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.ubatch_utils import get_num_ubatches
from vllm_ascend.worker.v2.model_runner import NPUModelRunner
from vllm_ascend.worker.worker import get_kv_cache_groups

from ascend_attn import Geometry
from ascend_attn.planning.workspace import new_workspace
from ascend_attn_vllm import startup
from ascend_attn_vllm.ascend.mla import MlaImpl
from ascend_attn_vllm.plans import first_geometry, new_plan


@functools.cache
def reserve_while_profiling() -> None:
    stock_profile_run = NPUModelRunner.profile_run

    def profile_run(runner: Any, *args: Any, **options: Any) -> None:
        held = list(_stand_ins(runner))
        stock_profile_run(runner, *args, **options)
        del held

    NPUModelRunner.profile_run = profile_run


def prepare_kernels(vllm_config: Any, device: torch.device | str) -> int:
    layers = startup.our_layers(vllm_config).values()
    every = ((layer, each) for layer in layers for each in _geometries(layer, vllm_config))
    return startup.prepare(every, device)


def _stand_ins(runner: Any) -> Iterator[object]:
    """As much memory as the workspace, every plan and Triton's launcher will take."""
    config, device = runner.vllm_config, runner.device
    layers, launcher = startup.our_layers(config), prepare_kernels(config, device)
    yield (workspace := new_workspace(device))
    for names in _builders(runner, set(layers)):
        for geometry in {each for name in names for each in _geometries(layers[name], config)}:
            yield new_plan(geometry, config, device, workspace)
    # The launcher frees its workspace after each launch, but graphs keep one in their own pool.
    graphs = config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    yield torch.empty(launcher * (1 + graphs), dtype=torch.uint8, device=device)


def _builders(runner: Any, ours: set[str]) -> list[set[str]]:
    """Our layers in each builder that vLLM will make. Each has its own plans."""
    config = runner.vllm_config
    cache_groups = get_kv_cache_groups(config, runner.get_kv_cache_layer_configs())
    groups = [ours.intersection(group.layer_names) for group in cache_groups]
    groups.append(ours.difference(*groups))  # those with no cache of their own
    # A speculator builds for its layers again, and may plan them both with and without a mask.
    drafts = getattr(runner.speculator, "draft_attn_layer_names", ())
    groups += 2 * [group.intersection(drafts) for group in groups]
    return groups * get_num_ubatches(config.parallel_config)


def _geometries(layer: Any, vllm_config: Any) -> list[Geometry]:
    paged = first_geometry(layer, vllm_config)
    return [paged, *(layer.impl.expanded_geometries() if isinstance(layer.impl, MlaImpl) else ())]
