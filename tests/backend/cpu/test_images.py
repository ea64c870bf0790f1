"""Bidirectional image tokens through `vllm serve`, against transformers."""

from types import SimpleNamespace

import pytest
import torch
from transformers import Gemma4TextConfig
from transformers.models.gemma4.modeling_gemma4 import create_masks_for_vision_model
from vllm.multimodal.utils import encode_image_url

from ascend_attn.device.modify import user_bounds
from ascend_attn.layers import spans
from ascend_attn.samples.tensors import int32
from tests.backend.cpu.models import TOLERANCE, largest_error
from tests.backend.cpu.pictures import image_inputs, picture, save_gemma3, save_gemma4
from tests.backend.cpu.runner import attention_layers
from tests.backend.cpu.server import graphs, serve


@pytest.mark.slow
@pytest.mark.parametrize("save", [save_gemma3, save_gemma4])
def test_two_images_in_full_graphs(tmp_path, save):
    pytest.importorskip("torchvision", reason="vLLM's classes for these models import it")
    model, processor = save(tmp_path)
    images = [picture(0), picture(1)]
    urls = [
        {"type": "image_url", "image_url": {"url": encode_image_url(each, format="PNG")}}
        for each in images
    ]
    message = {"role": "user", "content": urls}
    mark = "<start_of_image>" if save is save_gemma3 else "<image>"
    template = "{{ 'w20 IMAGE w21 w22 IMAGE w23' }}".replace("IMAGE", mark)
    options = "--chat-template", template, *graphs("FULL", [2, 96])
    options += "--limit-mm-per-prompt", '{"image": 2, "video": 0, "audio": 0}'
    options += "--max-model-len", "256", "--max-num-batched-tokens", "96"
    with serve(tmp_path, *options) as server:
        answer = server.post(
            "/v1/chat/completions",
            messages=[message],
            max_tokens=3,
            temperature=0,
            logprobs=True,
            top_logprobs=5,
            return_token_ids=True,
            return_tokens_as_token_ids=True,
        )
    [choice] = answer["choices"]
    steps = choice["logprobs"]["content"]
    top = [{each["token"]: each["logprob"] for each in step["top_logprobs"]} for step in steps]
    choice |= {"prompt_token_ids": answer["prompt_token_ids"], "logprobs": {"top_logprobs": top}}
    assert largest_error(model, [choice], **image_inputs(processor, images, choice)) < TOLERANCE


def test_gemma_4_gets_the_masks_of_transformers():
    """The image is wider than the window."""
    text = Gemma4TextConfig(
        sliding_window=8, use_bidirectional_attention="vision", attn_implementation="eager"
    )
    position = torch.arange(30)
    image = torch.where((position >= 5) & (position <= 20), 0, -1)[None]
    masks = create_masks_for_vision_model(text, torch.zeros(1, 30, 1), None, None, None, image)
    layers = attention_layers(
        {"per_layer_sliding_window": 8}, {}
    ).compilation_config.static_forward_context
    for layer, kind in zip(layers.values(), ("sliding_attention", "full_attention"), strict=True):
        layer.use_mm_prefix = True
        layer.impl.vllm_config.model_config = SimpleNamespace(hf_text_config=text)
        mask = layer.impl.geometry(layer, 16, torch.float32, True).mask
        seen = mask.sees(position[:, None], position)
        if mask.key_bounds:
            _, last = user_bounds(mask.key_bounds, 0, position, [int32(spans.listed([[(5, 20)]]))])
            seen &= position <= last[:, None]
        assert torch.equal(seen, masks[kind][0, 0] == 0), kind
