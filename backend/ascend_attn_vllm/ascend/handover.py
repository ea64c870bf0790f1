"""Cuts a step in two, for `ASCEND_ATTN_PREFILL=stock`: its prompts, and the rows before them.

CANN takes lengths from the host. There they are exact for prompts alone, since a decode row may
have lost some drafts.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from vllm.config import CUDAGraphMode

from ascend_attn_vllm import startup
from ascend_attn_vllm.ascend.cann import Prompts, takes
from ascend_attn_vllm.plans import first_geometry, kind_of, splits_prompts
from ascend_attn_vllm.selection import stock_prefill
from ascend_attn_vllm.step import Metadata


class Handover(NamedTuple):
    ours: Metadata
    prompts: Prompts
    tokens: slice  # of the prompts


def layers_of(vllm_config: Any) -> set[str]:
    """The layers whose prompts go to CANN. Those that may share a plan go together, or stay."""
    if not stock_prefill():
        return set()
    handed, kept = {}, set()
    for name, layer in startup.our_layers(vllm_config).items():
        geometry, impl = first_geometry(layer, vllm_config), layer.impl
        if geometry.latent:
            able = impl.stock_prefill
        elif impl.is_draft:  # the host does not know its lengths; it plans after the target
            continue
        else:
            able = takes(kind_of(layer, geometry)) and _settings_allow(vllm_config)
        if able:
            handed[name] = geometry
        else:
            kept.add(geometry)
    return {name for name, geometry in handed.items() if geometry not in kept}


def _settings_allow(vllm_config: Any) -> bool:
    """Adaptive verification hides the offsets, and a draft's full graph needs the whole plan."""
    if splits_prompts(vllm_config):  # a rank's rows are then pieces of prompts, in another order
        return False
    speculation = vllm_config.speculative_config
    full = vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL
    return speculation is None or not (full or speculation.enable_adaptive_verification)


def cut(step: Metadata, common: Any) -> Handover | None:
    """None unless the batch ends in prompts, as the runner sorts all but the shortest."""
    if common.is_prefilling is None or common.seq_lens_cpu_upper_bound is None:
        return None
    lengths = common.seq_lens_cpu_upper_bound[: common.num_reqs].tolist()
    prefilling = dict(enumerate(common.is_prefilling.tolist()))
    first = end = max((row + 1 for row, length in enumerate(lengths) if length), default=0)
    while first and prefilling.get(first - 1):
        first -= 1
    if first == end:
        return None
    start, *ends = common.query_start_loc_cpu[first : end + 1].tolist()
    return Handover(
        replace(step, seqused_k=step.seqused_k[:first], num_tokens=start, planners={}),
        Prompts([each - start for each in ends], lengths[first:end], step.block_table[first:end]),
        slice(start, ends[-1]),
    )
