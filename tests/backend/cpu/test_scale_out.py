"""Tensor, pipeline and data parallelism on vLLM's own executors, Ray, and a handed-over cache."""

import json
from pathlib import Path

import pytest

from tests.backend.cpu.cluster import ray_cluster
from tests.backend.cpu.models import EXPERTS, assert_matches, prompts, save_model
from tests.backend.cpu.server import environment, graphs, serve

ROOT = str(Path(__file__).parents[3])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layers"), [("tensor", 2), ("pipeline", 1)])
def test_two_ranks_in_full_graphs(tmp_path, kind, layers):
    model = save_model(tmp_path, "LlamaForCausalLM")
    with serve(tmp_path, f"--{kind}-parallel-size", "2", *graphs("FULL", [2, 12])) as server:
        assert server.log.count(f"ascend-attn takes {layers} of {layers} layers") == 2
        assert_matches(server, model, prompts(3, 6))


@pytest.mark.slow
def test_ranks_that_settle_on_different_tiles_serve_together(tmp_path):
    model = save_model(tmp_path, "LlamaForCausalLM")
    flags = "--tensor-parallel-size", "2", "--worker-cls", "tests.backend.cpu.probe.CrampedWorker"
    with serve(tmp_path, *flags, ASCEND_ATTN_SELF_CHECK="1", PYTHONPATH=ROOT) as server:
        retries = [line for line in server.log.splitlines() if "trying a safer variant" in line]
        assert retries and all("TP1" in line and "ub overflow" in line for line in retries)
        assert_matches(server, model, prompts(3, 20))


@pytest.mark.slow
def test_an_idle_data_parallel_rank_keeps_its_cache(tmp_path):
    """The ranks of a mixture of experts step together, so the idle one runs dummy batches."""
    model = save_model(tmp_path, "Qwen3MoeForCausalLM", **EXPERTS)
    kept, other = prompts(35, 5)
    with serve(tmp_path, "--data-parallel-size", "2", "--api-server-count", "1") as server:
        assert server.log.count("ascend-attn takes 2 of 2 layers") == 2
        for rank, prompt in ((0, kept), (1, other), (0, kept)):
            server.http.headers["X-data-parallel-rank"] = str(rank)
            assert_matches(server, model, [prompt])
        assert server.counter("prefix_cache_hits_total") == 32


@pytest.mark.slow
def test_two_ranks_on_a_ray_cluster(tmp_path):
    model = save_model(tmp_path, "LlamaForCausalLM")
    options = "--tensor-parallel-size", "2", "--distributed-executor-backend", "ray"
    with (
        ray_cluster(environment({})) as variables,
        serve(tmp_path, *options, *graphs("FULL", [2, 12]), **variables) as server,
    ):
        assert_matches(server, model, prompts(3, 6))
        assert "RayWorkerProc" in server.log and "ascend-attn takes 2 of 2 layers" in server.log


@pytest.mark.slow
def test_a_prefill_server_hands_its_cache_to_a_decode_server(tmp_path):
    model, batch = save_model(tmp_path, "LlamaForCausalLM"), prompts(20, 37, 50)

    def connector(role):
        extra = {"shared_storage_path": str(tmp_path / "handed")}
        config = {"kv_connector": "ExampleConnector", "kv_connector_extra_config": extra}
        whole_prompts = "--max-num-batched-tokens", "128"  # which this connector needs
        return *whole_prompts, "--kv-transfer-config", json.dumps(config | {"kv_role": role})

    with serve(tmp_path, *connector("kv_producer")) as server:
        server.complete(batch, max_tokens=1)
    buckets = graphs("FULL_DECODE_ONLY", [1, 2, 4, 6, 12, 18])
    with serve(tmp_path, *connector("kv_consumer"), "--max-num-seqs", "18", *buckets) as server:
        assert "Captured FULL graphs for [1, 2, 4, 6, 12, 18] tokens" in server.log
        assert_matches(server, model, batch)
        assert server.counter("external_prefix_cache_hits_total") == 16 + 32 + 48
