"""Attention that is not causal: encoder-only models and cross attention."""

import io

import pytest
import soundfile
import torch
import transformers

from tests.backend.cpu.families import ONE_HEAD_EACH
from tests.backend.cpu.models import TOLERANCE, VOCABULARY, prompts, save_model
from tests.backend.cpu.server import graphs, serve


def test_an_embedding_model_needs_no_cache(tmp_path):
    model = save_model(tmp_path, "BertModel", **ONE_HEAD_EACH, initializer_range=0.06)
    batch = prompts(19, 1, 7)
    options = "--dtype", "float32", "--max-model-len", "32", *graphs("PIECEWISE", [32])
    with serve(tmp_path, *options) as server:
        assert "ascend-attn takes 2 of 2 layers" in server.log
        served = server.post("/v1/embeddings", input=batch)["data"]
    for prompt, answer in zip(batch, served, strict=True):
        first_token = model(torch.tensor([prompt])).last_hidden_state[0, 0]
        error = torch.tensor(answer["embedding"]) - first_token / first_token.norm()
        assert error.abs().max() < TOLERANCE / 100  # each component is about 1/16


TASK = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
WHISPER = {
    "intermediate_size": None,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "max_source_positions": 50,  # one second
    "max_target_positions": 64,
    "eos_token_id": VOCABULARY - len(TASK) - 1,
    "decoder_start_token_id": VOCABULARY - len(TASK),
    "begin_suppress_tokens": [],
    "tie_word_embeddings": True,
}


@pytest.mark.slow
def test_cross_attention(tmp_path):
    """This route gives no log-probabilities, so greedy tokens are compared."""
    model = save_model(tmp_path, "WhisperForConditionalGeneration", **ONE_HEAD_EACH, **WHISPER)
    words = {f"w{index}": index for index in range(VOCABULARY - len(TASK) - 1)}
    tokenizer = transformers.WhisperTokenizer(words, [], extra_special_tokens=TASK)
    features = transformers.WhisperFeatureExtractor(chunk_length=1)
    transformers.WhisperProcessor(features, tokenizer).save_pretrained(tmp_path)

    texts = []
    options = "--max-model-len", "64", "--max-num-batched-tokens", "64"
    with serve(tmp_path, *options, *graphs("FULL_DECODE_ONLY", [2])) as server:
        assert "ascend-attn takes 4 of 4 layers" in server.log
        assert "left to stock: the image and audio encoders" in server.log
        for pitch in (0.05, 0.9):
            audio = torch.sin(pitch * torch.arange(8000.0) ** 1.1).numpy()
            heard = features(audio, sampling_rate=16000, return_tensors="pt").input_features
            tokens = tokenizer.convert_tokens_to_ids(TASK)
            for _ in range(6):
                logits = model(heard, decoder_input_ids=torch.tensor([tokens])).logits
                tokens.append(int(logits[0, -1].argmax()))
            texts.append(transcribe(server, audio, max_completion_tokens=6))
            assert texts[-1] == tokenizer.decode(tokens, skip_special_tokens=True)
    assert texts[0] != texts[1]


def transcribe(server, audio, **options):
    file = io.BytesIO()
    soundfile.write(file, audio, 16000, format="WAV", subtype="FLOAT")
    form = {"language": "en", "temperature": 0, **options}
    return server.send("/v1/audio/transcriptions", data=form, files={"file": file.getvalue()})[
        "text"
    ].strip()
