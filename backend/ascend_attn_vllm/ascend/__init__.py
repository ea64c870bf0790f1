"""The adapter for vllm-ascend.

vllm-ascend has no setting that selects an outside backend, so `install` wraps three methods of its
platform. It runs in every vLLM process; the modules that need a device load only in workers.
"""

import functools
from typing import Any

from ascend_attn_vllm import image_config
from ascend_attn_vllm.ascend.choice import choose_backend
from ascend_attn_vllm.selection import require_series


@functools.cache
def install() -> None:
    require_series("vllm-ascend")

    from vllm_ascend.platform import NPUPlatform

    stock_backend = NPUPlatform.get_attn_backend_cls
    settle_block_size = NPUPlatform.update_block_size_for_backend
    check_config = NPUPlatform.check_and_update_config

    def check_and_update_config(vllm_config: Any) -> None:
        image_config.adjust_config(vllm_config)
        check_config(vllm_config)

    def get_attn_backend_cls(selected: Any, attn_selector_config: Any, **options: Any) -> str:
        stock = stock_backend(selected, attn_selector_config, **options)
        return choose_backend(stock, attn_selector_config)

    def update_block_size_for_backend(vllm_config: Any) -> None:
        # Every executor calls this in each worker, once the model is loaded.
        from ascend_attn_vllm import startup
        from ascend_attn_vllm.ascend import block_tables, handover, host_wait, image_ranges, memory

        settle_block_size(vllm_config)
        if not vllm_config.is_mm_encoder_only:
            startup.announce(vllm_config, len(handover.layers_of(vllm_config)))
            host_wait.skip_host_wait()
            block_tables.stay_inside_block_tables()
            image_ranges.forward_if_needed(vllm_config)
            memory.reserve_while_profiling()
            # Now, and not in a forward pass, where other ranks would wait for a slow one in HCCL.
            memory.prepare_kernels(vllm_config, NPUPlatform.device_type)

    NPUPlatform.check_and_update_config = staticmethod(check_and_update_config)
    NPUPlatform.get_attn_backend_cls = staticmethod(get_attn_backend_cls)
    NPUPlatform.update_block_size_for_backend = staticmethod(update_block_size_for_backend)
