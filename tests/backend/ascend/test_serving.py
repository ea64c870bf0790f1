"""Model families against transformers, through vllm-ascend's worker and model runner."""

import pytest
import torch
import transformers

from tests.backend.ascend.engine import POSITIONS, ROUNDING, Engine, graphs
from tests.backend.cpu.families import FAMILIES, ONE_HEAD_EACH
from tests.backend.cpu.models import VOCABULARY, largest_error, prompts, save_model
from tests.backend.cpu.test_encoders import TASK, WHISPER


@pytest.mark.parametrize(("layout", "block_size"), [("NHD", 128), ("HND", 256)])
def test_chunked_prefill_and_prefix_caching(tmp_path, monkeypatch, layout, block_size):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    model = save_model(tmp_path, "Qwen3ForCausalLM", **POSITIONS)
    engine = Engine(tmp_path, block_size=block_size)
    assert engine.log.count("ascend-attn takes 2 of 2 layers") == 1
    keys, _ = engine.layers[0].kv_cache
    assert keys.shape[1:3] == {"NHD": (128, 2), "HND": (2, 128)}[layout]

    [prefix] = prompts(block_size, seed=1)
    engine.assert_matches(model, [[*prefix, 5], *prompts(1, 20)], max_tokens=2)
    answers = engine.assert_matches(model, prompts(3, 9, prefix=prefix), max_tokens=2)
    assert [answer["cached_tokens"] for answer in answers] == [block_size] * 2


def test_sliding_window_and_softcap(tmp_path):
    family = FAMILIES["softcap and windows"]
    model = save_model(tmp_path, family.architecture, **family.config, **POSITIONS)
    Engine(tmp_path, **graphs("FULL_DECODE_ONLY", [2])).assert_matches(model, prompts(150, 19))


def test_alibi(tmp_path):
    model = save_model(tmp_path, "BloomForCausalLM", **ONE_HEAD_EACH, **POSITIONS)
    for block in model.transformer.h:
        block.mlp.gelu_impl = torch.nn.GELU()  # as in vLLM; transformers approximates it
    Engine(tmp_path, **graphs("FULL_DECODE_ONLY", [2])).assert_matches(model, prompts(40, 3))


@pytest.mark.parametrize(
    "layers",
    [
        [{"sinks": True}, {"dim": 192, "v_dim": 128}, {"dim": 192, "v_dim": 128, "shares": 1}],
        [{"chunk": 128}, {}],
        [{"window": 8, "late": True}, {}, {"shares": 1, "late": True}],
    ],
    ids=[
        "sinks, narrow values, shared KV",
        "local chunks",
        "settings changed after a layer is built",
    ],
)
def test_layers_of_several_kinds_in_full_graphs(tmp_path, layers):
    from tests.backend.ascend.probe_model import save_probe

    model = save_probe(tmp_path, *layers)
    engine = Engine(tmp_path, **graphs("FULL", [2, 48]))
    engine.assert_matches(model, prompts(126, 5))
    assert engine.replays >= 4


def test_new_sinks_take_effect_in_the_next_step(tmp_path):
    from tests.backend.ascend.probe_model import save_probe

    model = save_probe(tmp_path, {"sinks": True})
    engine = Engine(tmp_path, **graphs("FULL_DECODE_ONLY", [2]))
    model.layers[0].sinks.data -= 6
    with pytest.raises(AssertionError, match="off by"):
        engine.assert_matches(model, prompts(9, 3))
    engine.runner.model.load_weights([("layers.0.sinks", model.layers[0].sinks.data)])
    replays = engine.replays
    engine.assert_matches(model, prompts(9, 3))
    assert engine.replays > replays


def test_an_encoder(tmp_path):
    model = save_model(tmp_path, "BertModel", **ONE_HEAD_EACH, **POSITIONS)
    engine = Engine(tmp_path, runner="pooling", max_model_len=96)
    assert "takes 2 of 2 layers" in engine.log
    batch = prompts(30, 1, 17)
    for prompt, result in zip(batch, engine.embed(batch), strict=True):
        exact, rounded = (
            torch.nn.functional.normalize(each.last_hidden_state[0], dim=-1)
            for each in engine.exact_and_rounded(model, torch.tensor([prompt]))
        )
        tolerance = max(ROUNDING * (exact - rounded).abs().max(), 1e-5)
        torch.testing.assert_close(result, exact[0], atol=tolerance, rtol=0)


def test_cross_attention(tmp_path):
    model = save_model(tmp_path, "WhisperForConditionalGeneration", **ONE_HEAD_EACH, **WHISPER)
    words = {f"w{index}": index for index in range(VOCABULARY - len(TASK) - 1)}
    tokenizer = transformers.WhisperTokenizer(words, [], extra_special_tokens=TASK)
    features = transformers.WhisperFeatureExtractor(chunk_length=1)
    transformers.WhisperProcessor(features, tokenizer).save_pretrained(tmp_path)
    audio = torch.sin(0.9 * torch.arange(8000.0) ** 1.1).numpy()
    heard = features(audio, sampling_rate=16000, return_tensors="pt").input_features

    engine = Engine(tmp_path, max_model_len=64)
    assert "takes 4 of 4 layers" in engine.log
    task = tokenizer.convert_tokens_to_ids(TASK)
    answers = engine.complete([task, [*task, 7]], 3, multi_modal_data={"audio": (audio, 16000)})

    def decoder(tokens, use_cache):
        return model(heard, decoder_input_ids=tokens)

    assert largest_error(decoder, answers) < engine.tolerance(decoder, [task])


def test_batch_invariance(tmp_path, monkeypatch):
    from tests.backend.ascend.probe_model import save_probe

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model = save_probe(tmp_path, {})
    engine = Engine(tmp_path)
    engine.assert_matches(model, prompts(130, 2))
    [step] = engine.runner.model_state.attn_metadata.values()
    assert [plan.geometry.batch_invariant for plan in step.plans.values()] == [True]


def test_a_hybrid_model_keeps_its_recurrent_layers(tmp_path):
    family = FAMILIES["hybrid"]
    model = save_model(tmp_path, family.architecture, **family.config, **POSITIONS)
    engine = Engine(tmp_path)
    assert "left to stock: 1 on ShortConvAttentionBackend" in engine.log
    engine.assert_matches(model, prompts(130, 4), max_tokens=2)
