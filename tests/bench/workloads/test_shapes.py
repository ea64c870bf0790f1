"""Layers from presets, configuration files and flags."""

import argparse
import json
import shlex

import pytest
import torch
import transformers

from ascend_attn.layers.mask import Mask
from ascend_attn_bench.cli.flags import add_shape_arguments, flags_for, layers_from, names_a_shape
from ascend_attn_bench.workloads.models import PRESETS, model_layers, read_model
from ascend_attn_bench.workloads.shapes import Shape

SPARSE = ("deepseek_v32", "deepseek_v4", "glm_moe_dsa")


def model_shapes(name):
    return read_model(name).shapes


def parse(flags):
    parser = argparse.ArgumentParser()
    add_shape_arguments(parser)
    return parser.parse_args(shlex.split(flags))


@pytest.mark.parametrize(("tp", "heads"), [(1, (64, 4)), (4, (16, 1)), (16, (4, 1))])
def test_kv_heads_are_divided_and_then_repeated(tp, heads):
    (layer,) = model_layers(" Qwen3-235B-A22B", tp=tp)
    assert (layer.geometry.q_heads, layer.geometry.kv_heads) == heads


@pytest.mark.parametrize("tp", [7, 8])
def test_ranks_that_do_not_divide_the_heads_are_refused(tp):
    with pytest.raises(ValueError, match=f"28 query heads and 4 KV heads .* {tp} ranks"):
        model_layers("qwen2.5-7b", tp=tp)


@pytest.mark.parametrize(
    ("config", "shapes"),
    [
        ({"model_type": "mistral"}, PRESETS["mistral-7b"]),
        ({"model_type": "gpt_oss"}, PRESETS["gpt-oss-20b"]),
        ({"model_type": "deepseek_v3"}, PRESETS["deepseek-v3"]),
        ({"model_type": "llama4"}, PRESETS["llama-4-scout"]),
        ({"model_type": "qwen3_next"}, PRESETS["qwen3-next-80b-a3b"]),
        ({"model_type": "gemma3n"}, PRESETS["gemma-3n-e4b"]),
        ({"model_type": "mimo_v2_flash"}, PRESETS["mimo-v2-flash"]),
        ({"model_type": "gemma4"}, [Shape(8, 4, 256, mask=Mask.of(window=512)), Shape(8, 4, 512)]),
        ({"model_type": "bert"}, PRESETS["bert-base"]),
        ({"model_type": "bloom", "n_head": 32, "n_embed": 4096}, PRESETS["bloom-7b"]),
        (
            {"model_type": "gemma2", "num_attention_heads": 16, "num_key_value_heads": 8},
            PRESETS["gemma-2-9b"],
        ),
        (
            {"model_type": "whisper", "d_model": 1280, "encoder_attention_heads": 20},
            PRESETS["whisper-large"],
        ),
        (
            {"model_type": "qwen2", "sliding_window": 9, "use_sliding_window": False},
            [Shape(32, 32, 128)],
        ),
        (
            {"model_type": "unheard-of", "num_attention_heads": 4, "hidden_size": 256},
            [Shape(4, 4, 64)],
        ),
        (
            {"model_type": "chatglm", "num_attention_heads": 32, "multi_query_group_num": 2}
            | {"kv_channels": 128},
            [Shape(32, 2, 128)],
        ),
        *(
            ({"model_type": f"with {key}", key: {"model_type": "mistral"}}, PRESETS["mistral-7b"])
            for key in ("llm_config", "language_config")
        ),
        ({"model_type": "qwen2_5_omni"}, [Shape(28, 4, 128)]),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_a_folder_gives_its_models_shapes(tmp_path, config, shapes):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert set(model_shapes(str(tmp_path))) == set(shapes)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor_is_read(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text(transformers.MistralConfig().to_json_string(), encoding, newline="\r\n")
    assert model_shapes(str(path)) == PRESETS["mistral-7b"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"model_type": "lla', "Unterminated"),
        ("[]", "JSON object"),
        ("{}", "num_attention_heads"),
        ('{"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 9}}', "dual chunk"),
        *((f'{{"model_type": "{kind}"}}', "sparse, which stays") for kind in SPARSE),
    ],
)
def test_a_damaged_or_unsupported_file_is_named_with_the_cause(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=f"config.json: .*{cause}"):
        model_shapes(str(tmp_path))


def test_a_hub_name_fetches_the_configuration_alone(tmp_path, monkeypatch):
    transformers.MistralConfig().save_pretrained(tmp_path)
    folders = {("owner/model", "config.json", "quant_model_description.json"): tmp_path}
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda name, allow_patterns: folders[name, *allow_patterns],
    )
    assert model_shapes("owner/model") == PRESETS["mistral-7b"]
    with pytest.raises(ValueError, match="'owner/mode' is not a folder, and the hub"):
        model_shapes("owner/mode")


@pytest.mark.parametrize(
    ("config", "flags", "dtype"),
    [
        ({"model_type": "qwen3", "torch_dtype": "float16"}, "", torch.float16),
        ({"model_type": "qwen3", "dtype": "float16"}, "--dtype bfloat16", torch.bfloat16),
        ({"model_type": "qwen3", "dtype": "float32"}, "", torch.bfloat16),
        ({"model_type": "gemma2", "dtype": "float16"}, "", torch.bfloat16),
        ({"model_type": "bert", "dtype": "float32"}, "", torch.float16),
        ({"llm_config": {"model_type": "qwen3", "torch_dtype": "float16"}}, "", torch.float16),
    ],
)
def test_the_dtype_is_the_one_that_would_be_served(tmp_path, config, flags, dtype):
    (tmp_path / "config.json").write_text(json.dumps(config))
    layers = layers_from(parse(f"--model {tmp_path} {flags}"))
    assert {layer.geometry.dtype for layer in layers} == {dtype}


def test_a_c8_checkpoint_has_an_int8_cache(tmp_path):
    transformers.MistralConfig().save_pretrained(tmp_path)
    (tmp_path / "quant_model_description.json").write_text('{"kv_cache_type": "C8"}')
    (layer,) = layers_from(parse(f"--model {tmp_path}"))
    assert str(layer) == "32/8x128 int8 KV per channel window 4096"


def test_the_start_of_a_preset_suggests_it():
    with pytest.raises(ValueError, match="Did you mean qwen3-30b-a3b"):
        model_shapes("qwen3-30b")


def test_flags_override_the_model():
    args = parse("--model gemma-2-9b --tp 2 --head-dim 64 --window 1k --kv-dtype int8")
    (layer,) = layers_from(args)
    g = layer.geometry
    assert (g.q_heads, g.head_dim, g.mask.window_size[0], g.kv_dtype) == (8, 64, 1023, torch.int8)
    assert layer.softcap == 50
    assert names_a_shape(args) and names_a_shape(parse("--dtype float16"))
    assert not names_a_shape(parse(""))


@pytest.mark.parametrize(
    "flags",
    [
        f"--model {' '.join(PRESETS)}",
        "--kv-dtype int8 --scales head --dtype float16 --page-size 48 --batch-invariant",
        "--model bert-base --window 65 --kv-dtype fp8 --scales head",
        "--model kimi-k2 --rope-dim 0 --kv-heads 1 --v-head-dim 512 --head-dim 512",
    ],
)
def test_a_layers_flags_give_the_layer_back(flags):
    for layer in layers_from(parse(flags)):
        assert layers_from(parse(" ".join(flags_for(layer)))) == [layer]
