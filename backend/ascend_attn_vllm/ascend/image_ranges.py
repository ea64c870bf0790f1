"""vllm-ascend knows where each request's images lie, but does not tell the builders."""

import functools
from typing import Any

from vllm.v1.worker.gpu.model_states.interface import ModelSpecificAttnMetadata
from vllm_ascend.worker.v2.model_states.default import AscendModelState

from ascend_attn_vllm import startup
from ascend_attn_vllm.plans import first_geometry


class _Ranges(ModelSpecificAttnMetadata):
    def __init__(self, state: Any, batch: Any) -> None:
        rows = enumerate(batch.req_ids)
        self.by_row = {row: state.mm_prefix_ranges.get(request, []) for row, request in rows}

    def get_extra_common_attn_kwargs(self, cache_group_idx: int, num_reqs: int) -> dict[str, Any]:
        return {"mm_req_doc_ranges": self.by_row}


def forward_if_needed(vllm_config: Any) -> None:
    layers = startup.our_layers(vllm_config).values()
    if any(first_geometry(layer, vllm_config).mask.key_bounds for layer in layers):
        _forward()


@functools.cache
def _forward() -> None:
    prepare = AscendModelState.prepare_attn

    def prepare_attn(state: Any, input_batch: Any, *args: Any, **options: Any) -> Any:
        if state.mm_prefix_ranges is not None and not options.get("model_specific_attn_metadata"):
            options["model_specific_attn_metadata"] = _Ranges(state, input_batch)
        return prepare(state, input_batch, *args, **options)

    AscendModelState.prepare_attn = prepare_attn
