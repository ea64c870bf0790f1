"""Tiny random models, and the comparison of a server with transformers."""

import copy
import json
import random

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

VOCABULARY = 96
TOLERANCE = 2e-4  # on a log-probability, in float32

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    # Large weights make attention sharp, so that one wrong key moves the result.
    "initializer_range": 0.15,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def save_model(folder, architecture, **config):
    """Save a random model of transformers' class `architecture`. A size of None is left out."""
    model_class = getattr(transformers, architecture)
    config = {name: value for name, value in {**SIZES, **config}.items() if value is not None}
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**config, attn_implementation="eager")).eval()
    model.save_pretrained(folder)
    _save_tokenizer(folder)
    return model


def _save_tokenizer(folder):
    words = Tokenizer(WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(folder)


def save_lora(folder, model, rank=8):
    """Save a random adapter for the queries and the values, and return the model with it merged."""
    merged, weights = copy.deepcopy(model), {}
    for name, layer in merged.named_modules():
        if name.endswith(("q_proj", "v_proj")):
            down, up = (torch.randn(n, rank) / 4 for n in (layer.in_features, layer.out_features))
            weights[f"base_model.model.{name}.lora_A.weight"] = down.T.contiguous()
            weights[f"base_model.model.{name}.lora_B.weight"] = up
            layer.weight.data += up @ down.T
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": ["q_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def prompts(*lengths, prefix=(), seed=0):
    generator = random.Random(seed)
    return [[*prefix, *generator.choices(range(4, VOCABULARY), k=n)] for n in lengths]


def largest_error(model, choices, **inputs):
    """The largest difference from transformers over all served log-probabilities."""
    errors = []
    for choice in choices:
        prompt, answer = choice["prompt_token_ids"], choice["token_ids"]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer]), use_cache=False, **inputs).logits[0]
        expected = logits[len(prompt) - 1 : -1].log_softmax(-1)
        for row, served in zip(expected, choice["logprobs"]["top_logprobs"], strict=True):
            errors += [value - row[int(token.split(":")[1])] for token, value in served.items()]
    return torch.stack(errors).abs().max().item()


def assert_matches(server, model, batch, max_tokens=4, tolerance=TOLERANCE):
    choices = server.complete(batch, max_tokens)
    assert [len(choice["token_ids"]) for choice in choices] == [max_tokens] * len(batch)
    error = largest_error(model, choices)
    assert error < tolerance, f"a log-probability is off by {error}, over {tolerance}"
    return choices
