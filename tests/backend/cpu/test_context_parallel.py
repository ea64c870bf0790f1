"""Both kinds of context parallelism on two ranks, through `vllm serve`."""

import pytest

from tests.backend.cpu.deepseek import add_mtp_layer, save_deepseek
from tests.backend.cpu.models import assert_matches, prompts, save_model
from tests.backend.cpu.server import graphs, serve, speculation

SHARDS = "--tensor-parallel-size", "2", "--decode-context-parallel-size", "2"


@pytest.mark.slow
@pytest.mark.parametrize("interleave", [1, 4, 16])
def test_a_sharded_latent_cache_with_mtp_in_full_graphs(tmp_path, interleave):
    """With an interleave above 1, the second rank at first holds no key of the short prompt."""
    model = save_deepseek(tmp_path)
    add_mtp_layer(tmp_path, model)
    options = *SHARDS, "--cp-kv-cache-interleave-size", str(interleave), *speculation("mtp")
    with serve(tmp_path, *options, *graphs("FULL", [2, 8])) as server:
        assert server.log.count("takes 3 of 3 layers") == 2
        assert_matches(server, model, prompts(38, 2))
        assert server.counter("spec_decode_num_draft_tokens_total") > 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["GQA", "MLA"])
def test_prompts_split_between_ranks(tmp_path, kind):
    """The last request decodes alone, so that one rank is idle."""
    model = save_deepseek(tmp_path) if kind == "MLA" else save_model(tmp_path, "LlamaForCausalLM")
    options = "--prefill-context-parallel-size", "2", *graphs("FULL_DECODE_ONLY", [1, 4])
    with serve(tmp_path, *options) as server:
        assert server.log.count("takes 2 of 2 layers") == 2
        assert_matches(server, model, prompts(9, 1, 45))
