"""`vllm serve` against transformers, without graphs and with each kind of them."""

import ast
import json
import re
from pathlib import Path

import pytest

from tests.backend.cpu.models import EXPERTS, assert_matches, prompts, save_model
from tests.backend.cpu.server import graphs, serve

SIZES = [1, 2, 4, 6, 12, 18]


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = save_model(folder, "LlamaForCausalLM")
    with serve(folder) as server:
        yield server, model


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3-moe")
    model = save_model(folder, "Qwen3MoeForCausalLM", **EXPERTS)
    with serve(folder, *graphs("FULL", SIZES), "--async-scheduling") as server:
        yield server, model


@pytest.fixture(params=["eager", "full"])
def served(request):
    return request.getfixturevalue(request.param)


def test_the_log_names_the_device_and_the_layers(served):
    assert served[0].log.count("ascend-attn takes 2 of 2 layers on the CPU") == 1


def test_the_log_holds_no_false_alarm(served):
    assert not re.search("Traceback|bisheng", served[0].log)


def test_concurrent_requests_with_chunked_prefill(served):
    """With graphs, some of these steps are mixed, some padded, and some beyond every bucket."""
    assert_matches(*served, prompts(1, 37, 16, 7, 9))


def test_prefix_caching(served):
    """Two prefixes of two pages, each shared by two requests that run together."""
    server, model = served
    first, second = prompts(32, 32, seed=1)
    assert_matches(server, model, [[*first, 5], [*second, 5]], max_tokens=1)
    hits = server.counter("prefix_cache_hits_total")
    a, b = prompts(1, 6, prefix=first, seed=2), prompts(3, 2, prefix=second, seed=3)
    assert_matches(server, model, [a[0], b[0], a[1], b[1]])
    assert server.counter("prefix_cache_hits_total") - hits == 4 * 32


def test_a_chat_request_with_sampling(eager):
    answer = eager[0].post(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": "w5 w6 w7"}],
        max_tokens=3,
        ignore_eos=True,
        top_p=0.9,
        top_k=20,
        repetition_penalty=1.1,
    )
    assert len(answer["choices"][0]["message"]["content"].split()) == 3


def test_graphs_are_captured_only_on_request_and_in_the_sizes_given(eager, full):
    assert "Captured" not in eager[0].log
    assert f"Captured FULL graphs for {SIZES} tokens" in full[0].log


@pytest.mark.slow
def test_batch_invariance_gives_the_same_bits_alone_and_in_company(tmp_path):
    model = save_model(tmp_path, "LlamaForCausalLM")
    *others, prompt = prompts(3, 20, 14)
    options = "--no-enable-prefix-caching", *graphs("FULL", [1, 4])
    variables = {"VLLM_BATCH_INVARIANT": "1", "ASCEND_ATTN_SELF_CHECK": "1"}
    with serve(tmp_path, *options, **variables) as server:
        [alone] = assert_matches(server, model, [prompt], max_tokens=3)
        *_, in_company = assert_matches(server, model, [*others, prompt], max_tokens=3)
    assert alone["logprobs"] == in_company["logprobs"]


@pytest.mark.slow
def test_piecewise_graphs_alone(tmp_path):
    model = save_model(tmp_path, "LlamaForCausalLM")
    with serve(tmp_path, *graphs("PIECEWISE", [2, 12])) as server:
        assert "Captured PIECEWISE graphs for [2, 12] tokens" in server.log
        assert_matches(server, model, prompts(3, 6))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "logged"),
    [
        ({"cudagraph_mode": "FULL"}, ["FULL graphs for [1, 2, 4, 8]"]),
        (
            {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 32]},
            ["FULL graphs for [1, 32]"],
        ),
        (
            {
                "decode_cudagraph_capture_request_sizes": [1, 3],
                "prefill_cudagraph_capture_token_sizes": [10],
            },
            ["FULL graphs for [1, 3]", "PIECEWISE graphs for [10]"],
        ),
    ],
    ids=["default sizes", "a size above the model's length", "sizes by phase"],
)
def test_other_capture_sizes(tmp_path, config, logged):
    model = save_model(tmp_path, "LlamaForCausalLM")
    with serve(tmp_path, "-cc", json.dumps(config), "--max-model-len", "16") as server:
        assert [line for line in logged if line not in server.log] == []
        assert_matches(server, model, prompts(3, 6))


def test_cached_prefixes_are_read_once_inside_a_graph(tmp_path):
    """Each request has one token a step, so a piece of work with several is a shared prefix."""
    model = save_model(tmp_path, "LlamaForCausalLM", max_position_embeddings=320)
    a, b = prompts(288, 288)  # long enough for sharing to pay
    options = (
        *("--max-model-len", "320", "--max-num-batched-tokens", "320"),
        *graphs("FULL_DECODE_ONLY", [4]),
        *("--worker-cls", "tests.backend.cpu.probe.SharingWorker"),
    )
    with serve(tmp_path, *options, PYTHONPATH=str(Path(__file__).parents[3])) as server:
        for prefix in (a, b):
            assert_matches(server, model, [prefix], max_tokens=1)
        assert_matches(server, model, [[*a, 5], [*b, 6], [*a, 7], [*b, 8]], max_tokens=5)
        assert_matches(server, model, [[*b, 9], [*b, 10], [11], [*b, 12]], max_tokens=5)
    seen = re.findall(r"replayed with groups (.*)", server.log)
    group_sizes = {tuple(map(len, ast.literal_eval(groups))) for groups in seen}
    assert group_sizes >= {(2, 2), (3,)}
