"""What a worker does once before it serves: say which layers are ours, and check the kernels."""

import os
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from ascend_attn import Geometry, selfcheck
from ascend_attn.chips import current_chip
from ascend_attn.runtime import device_type
from ascend_attn_vllm.plans import kind_of
from ascend_attn_vllm.selection import BACK_TO_STOCK, stock_prefill

logger = init_logger("vllm.ascend_attn")  # only loggers under "vllm" have a handler

SELF_CHECK = "ASCEND_ATTN_SELF_CHECK"


def announce(vllm_config: Any, handed_over: int = 0) -> None:
    """Log the layers taken, and how many of them give their prompts to CANN."""
    layers = all_layers(vllm_config).values()
    stock = [layer for layer in layers if not _is_ours(layer)]
    taken = len(layers) - len(stock)
    kinds = Counter(layer.get_attn_backend().__name__ for layer in stock)
    left = ", ".join(f"{count} on {backend}" for backend, count in kinds.items())

    # One pipeline stage of a hybrid model may well hold recurrent layers alone.
    recurrent_stage = vllm_config.parallel_config.pipeline_parallel_size > 1 and all(
        layer.get_attn_backend().is_ssm() for layer in layers
    )
    if not taken and not recurrent_stage:
        raise RuntimeError(
            f"ascend-attn would take no layer of this model ({left or 'it has no attention'}): "
            f"{BACK_TO_STOCK}."
        )
    if vllm_config.model_config.is_multimodal_model:  # they do not go through a backend
        left = ", ".join(filter(None, (left, "the image and audio encoders")))
    logger.info(
        "ascend-attn takes %d of %d layers on %s, with prefill %s%s",
        taken,
        len(layers),
        _device_name(),
        f"by CANN in {handed_over} of them" if stock_prefill() else "in Triton",
        f"; left to stock: {left}" if left else "",
    )


def all_layers(vllm_config: Any) -> dict[str, Any]:
    """Those of attention, and the recurrent ones."""
    layers = vllm_config.compilation_config.static_forward_context
    return {name: each for name, each in layers.items() if isinstance(each, AttentionLayerBase)}


def our_layers(vllm_config: Any) -> dict[str, Any]:
    return {name: each for name, each in all_layers(vllm_config).items() if _is_ours(each)}


def prepare(layers: Iterable[tuple[Any, Geometry]], device: torch.device | str) -> int:
    """Compile and check the kernels of vLLM's layers, passing over variants that do not work.

    Each rank decides alone, since no rank's result depends on another's tiles. Returns the bytes
    that Triton's launcher will allocate for a launch.
    """
    kinds = [kind_of(layer, each) for layer, each in layers]
    log = partial(logger.warning, "ascend-attn is %s")
    try:
        return selfcheck.prepare(kinds, device, _self_check_enabled(), log)
    except selfcheck.SelfCheckError as error:
        raise RuntimeError(
            f"ascend-attn failed its self-check, and will not serve: {error}\n"
            f"Please report this with the output of `ascend-attn check`, and {BACK_TO_STOCK}."
        ) from error


def _self_check_enabled() -> bool:
    value = os.environ.get(SELF_CHECK, "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"{SELF_CHECK}={value!r}: set it to 0 or 1, or leave it unset")
    return value == "1" if value else device_type() != "cpu"


def _is_ours(layer: Any) -> bool:
    # By the impl and not by the backend: a quantisation method can swap an impl's class.
    bases = type(getattr(layer, "impl", None)).__mro__
    return any(base.__module__.partition(".")[0] == __package__ for base in bases)


def _device_name() -> str:
    chip = current_chip().name
    if device_type() == "cpu":
        return f"the CPU (Triton interpreter, planned for Ascend {chip})"
    return f"Ascend {chip}"
