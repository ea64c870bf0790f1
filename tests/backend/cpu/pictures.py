"""Tiny models whose image tokens see each other both ways, with their processors."""

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from tests.backend.cpu.families import ALTERNATING
from tests.backend.cpu.models import SIZES, VOCABULARY

IMAGE_TOKENS, SIDE = 16, 32
SPECIAL = ["<pad>", "<bos>", "<eos>", "<unk>", "<start_of_image>", "<end_of_image>", "<image>"]
IMAGE_NAMES = dict(zip(("boi_token", "eoi_token", "image_token"), SPECIAL[4:], strict=True))
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": SIDE, "patch_size": 8, "vision_use_head": False}


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (SIDE, SIDE, 3), np.uint8))


def _tokenizer(**extra):
    words = [*SPECIAL, *("\n" * count for count in range(1, 5))]
    words += [f"w{index}" for index in range(len(words), VOCABULARY)]
    model = Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    model.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    named = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, **named, **extra)
    tokenizer.add_tokens(words[4:11][::-1])
    return tokenizer


def _pixels(kind):
    size = {"height": SIDE, "width": SIDE}
    return getattr(transformers, kind)(size=size, image_seq_length=IMAGE_TOKENS)


def save_gemma3(folder):
    text = SIZES | {
        "sliding_window": 20,
        "layer_types": ALTERNATING,
        "max_position_embeddings": 512,
    }
    ids = {"boi_token_index": 4, "eoi_token_index": 5, "image_token_index": 6}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=VISION, mm_tokens_per_image=IMAGE_TOKENS, **ids
    )
    parts = _pixels("Gemma3ImageProcessorPil"), _tokenizer(extra_special_tokens=IMAGE_NAMES)
    processor = transformers.Gemma3Processor(*parts, image_seq_length=IMAGE_TOKENS)
    return _save(folder, transformers.Gemma3ForConditionalGeneration, config, processor)


def save_paligemma(folder):
    text = SIZES | {"model_type": "gemma", "max_position_embeddings": 512}
    sizes = {"projection_dim": 64, "hidden_size": 64, "image_token_index": 6}
    config = transformers.PaliGemmaConfig(text_config=text, vision_config=dict(VISION), **sizes)
    processor = transformers.PaliGemmaProcessor(_pixels("SiglipImageProcessorPil"), _tokenizer())
    return _save(folder, transformers.PaliGemmaForConditionalGeneration, config, processor)


def save_gemma4(folder):
    """An image is wider than its window."""
    text = SIZES | {"sliding_window": 40, "layer_types": ALTERNATING, "global_head_dim": 64}
    text |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "default_output_length": 70}
    ids = {"boi_token_id": 4, "eoi_token_id": 5, "image_token_id": 6}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, **ids)
    others = {
        f"{kind}_token": f"w{90 + i}" for i, kind in enumerate(("audio", "boa", "eoa", "video"))
    }
    processor = transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(max_soft_tokens=70),
        tokenizer=_tokenizer(extra_special_tokens=IMAGE_NAMES | others),
        video_processor=transformers.Gemma4VideoProcessor(),
    )
    torch.manual_seed(0)
    model = transformers.Gemma4ForConditionalGeneration._from_config(
        config, attn_implementation="eager"
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor


def _save(folder, kind, config, processor):
    torch.manual_seed(0)
    model = kind._from_config(config, attn_implementation="eager").eval()
    for weight in model.model.multi_modal_projector.parameters():  # some start as zeros
        torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors").items()  # renamed as in the published ones
    renamed = {
        name.replace("vision_tower.", "vision_tower.vision_model."): w for name, w in weights
    }
    save_file(renamed, folder / "model.safetensors")
    return model, processor


def image_inputs(processor, images, choice):
    """What transformers needs beside the tokens of a prompt and its answer."""
    tokens = torch.tensor([choice["prompt_token_ids"] + choice["token_ids"]])
    kinds = tokens == SPECIAL.index("<image>")
    if isinstance(processor, transformers.PaliGemmaProcessor):  # it marks the answer
        kinds = torch.arange(tokens.shape[1])[None] >= len(choice["prompt_token_ids"])
    pixels = processor.image_processor(images, return_tensors="pt")
    inputs = {
        name: pixels[name] for name in ("pixel_values", "image_position_ids") if name in pixels
    }
    return inputs | {"mm_" * (len(inputs) > 1) + "token_type_ids": kinds.long()}
