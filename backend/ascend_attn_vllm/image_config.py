"""Scheduler settings for models with bidirectional image tokens.

A front-end process builds the config and may have no device, so this must not import the kernels.
"""

from typing import Any


def adjust_config(vllm_config: Any) -> None:
    """Have the scheduler keep a span in one step, so that all its keys exist when they are read."""
    model, scheduler = vllm_config.model_config, vllm_config.scheduler_config
    if model is None or not model.is_mm_prefix_lm:
        return
    scheduler.disable_chunked_mm_input = scheduler.is_multimodal_model
    if has_whole_prompt_span(model):  # so the keys of its first tokens depend on its last
        scheduler.enable_chunked_prefill = vllm_config.cache_config.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = max(
            scheduler.max_num_batched_tokens, model.max_model_len
        )
        scheduler.long_prefill_token_threshold = 0
        scheduler.max_num_scheduled_tokens = None  # derived from the budget as it was


def has_whole_prompt_span(model_config: Any) -> bool:
    return model_config.hf_config.model_type == "paligemma"
