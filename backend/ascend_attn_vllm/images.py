"""Models in which an image's tokens see each other both ways, such as Gemma 3 and PaliGemma."""

import functools
from typing import Any

import torch
from vllm.utils.platform_utils import is_pin_memory_available

from ascend_attn.layers import spans
from ascend_attn_vllm.image_config import has_whole_prompt_span
from ascend_attn_vllm.plans import max_rows, max_tokens


@functools.cache
def span_whole_prompts() -> None:
    """PaliGemma was trained so, but vLLM lists the image alone."""
    from vllm.v1.worker.gpu.model_states.default import DefaultModelState

    add = DefaultModelState.add_request

    def add_request(state: Any, index: int, request: Any) -> None:
        add(state, index, request)
        if state.mm_prefix_ranges is not None and has_whole_prompt_span(state.model_config):
            state.mm_prefix_ranges[request.req_id] = [(0, request.prompt_len - 1)]

    DefaultModelState.add_request = add_request


class ImageSpans:
    """Those of a step's queries, in a fixed vector on the device, which graphs read."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        span_whole_prompts()
        self._rows = max_rows(vllm_config)
        self.vector = spans.new_vector(self._rows, max_tokens(vllm_config), device)
        self._listed = self._no_spans = spans.listed([[]] * self._rows)

    def update(self, common: Any) -> None:
        """A step that follows another without images copies nothing."""
        has_images = any((common.mm_req_doc_ranges or {}).values())
        listed = self._list(common) if has_images else self._no_spans
        if listed != self._listed:
            staged = torch.tensor(listed, dtype=torch.int32, pin_memory=is_pin_memory_available())
            self.vector[: len(listed)].copy_(staged, non_blocking=True)
            self._listed = listed

    def _list(self, common: Any) -> list[int]:
        by_row: list[list[tuple[int, int]]] = [[] for _ in range(self._rows)]
        ends = common.seq_lens_cpu_upper_bound.tolist()  # exact within a prompt
        counts = common.query_start_loc_cpu.diff().tolist()
        for row, own in common.mm_req_doc_ranges.items():
            first, end = ends[row] - counts[row], ends[row]
            by_row[row] = [span for span in own if span[0] < end and span[1] > first]
        return spans.listed(by_row)
