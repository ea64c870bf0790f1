"""Bidirectional image tokens on vllm-ascend's runner, against transformers."""

from functools import partial

import pytest
import torch

from tests.backend.ascend.engine import Engine, graphs
from tests.backend.cpu.models import TOLERANCE, largest_error, prompts
from tests.backend.cpu.pictures import image_inputs, picture, save_gemma3, save_paligemma


@pytest.mark.parametrize("family", ["Gemma 3", pytest.param("PaliGemma", marks=pytest.mark.slow)])
def test_images_in_full_graphs(tmp_path, family):
    import torch_npu

    from tests.backend.ascend.operators import fused_attention

    torch_npu.npu_fused_infer_attention_score = partial(fused_attention, dtypes=[torch.float32])
    gemma = family == "Gemma 3"
    model, processor = (save_gemma3 if gemma else save_paligemma)(tmp_path)
    limits = {"limit_mm_per_prompt": {"image": 1 + gemma}, "mm_processor_cache_gb": 0}
    engine = Engine(tmp_path, **limits, max_num_batched_tokens=48, **graphs("FULL", [2, 48]))
    text = [token + 8 for token in prompts(9)[0] if token < 80]
    # The second image would straddle two steps.
    prompt, images = (
        ([*text, 4, *text, 4, 20], [picture(0), picture(1)]) if gemma else (text, [picture(0)])
    )
    [choice] = engine.complete([prompt], 3, multi_modal_data={"image": images})
    assert engine.replays >= 3
    assert largest_error(model, [choice], **image_inputs(processor, images, choice)) < TOLERANCE
