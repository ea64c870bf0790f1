"""When the runner waits for the device in each step of speculation."""

from types import SimpleNamespace
from unittest import mock

import torch

from tests.backend.ascend.engine import POSITIONS, Engine, speculation
from tests.backend.ascend.test_selection import configured
from tests.backend.cpu.families import FAMILIES
from tests.backend.cpu.models import prompts, save_model


def convolve_drafts(x, states, weight, bias, activation, **batch):
    """vllm-ascend's `causal_conv1d_update` takes no drafts. A state holds all their inputs."""
    width, outputs = weight.shape[1], []
    for row, new in enumerate(x.tensor_split(batch["query_start_loc"][1:-1].tolist())):
        state, first = (
            states[batch["conv_state_indices"][row].flatten()[0]],
            batch["num_accepted_tokens"][row] - 1,
        )
        inputs = torch.cat((state[:, first : first + width - 1], new.T), 1)
        outputs.append(torch.conv1d(inputs, weight[:, None], bias, groups=len(weight)).T)
        state[:, : inputs.shape[1] - 1] = inputs[:, 1:]
    return torch.cat(outputs)


def test_a_hybrid_model_speculates_with_no_wait(tmp_path):
    from vllm.model_executor.layers.mamba import short_conv

    family = FAMILIES["hybrid"]
    model = save_model(tmp_path, family.architecture, **family.config, **POSITIONS)
    ngram = speculation("ngram", prompt_lookup_min=1, prompt_lookup_max=2)
    short_conv.causal_conv1d_update = convolve_drafts
    engine = Engine(tmp_path, **ngram)
    engine.forbid_the_host_wait()
    engine.assert_matches(model, prompts(90, 60), max_tokens=6)
    assert engine.counter("num_draft_tokens") > engine.counter("num_accepted_tokens")


def skips(target, draft, architecture, method):
    """What the runner decides for groups of these backends, by name."""
    from vllm_ascend.attention.attention_v1 import AscendAttentionBackend
    from vllm_ascend.attention.gdn_attn_builder import AscendGDNAttentionBackend
    from vllm_ascend.attention.sfa_v1 import AscendSFABackend
    from vllm_ascend.worker.v2.model_runner import NPUModelRunner

    from ascend_attn_vllm.ascend import attention, host_wait

    stock = {"stock": AscendAttentionBackend, "sparse": AscendSFABackend}
    known = vars(attention) | stock | {"GDN": AscendGDNAttentionBackend}

    def group(name):
        builder = object.__new__(known[name].get_builder_cls())
        return SimpleNamespace(backend=known[name], metadata_builders=[builder])

    host_wait.skip_host_wait()
    runner = mock.Mock(sync_spec_pp_cpu_counts=False, model_state=None)
    runner.attn_groups = [[group(name) for name in target]]
    runner.speculator = SimpleNamespace(
        attn_groups=[[group(draft)]], attn_backends={"draft": known[draft]}
    )
    runner.model_config = SimpleNamespace(architecture=architecture, hf_config=SimpleNamespace())
    runner.model_config.hf_text_config = SimpleNamespace(model_type="")
    runner.speculative_config.configure_mock(method=method, enable_adaptive_verification=False)
    runner.speculative_config.draft_model_config.architectures = ["Qwen3DSparkModel"]
    runner.ascend_config.sparse_kv_offload_config.enabled = False
    for kind in "pipeline", "prefill_context", "decode_context":
        setattr(runner.parallel_config, f"{kind}_parallel_size", 1)
    NPUModelRunner.initialize_spec_cpu_length_sync(runner)
    assert runner.speculator.attn_backends == {"draft": known[draft]}
    assert runner.speculator.attn_groups[0][0].backend is known[draft]
    return runner._can_skip_spec_cpu_length_sync()


def test_it_is_skipped_unless_a_builder_needs_it_and_stock_would_wait():
    with configured():
        assert skips(["GDN", "AscendBackend"], "AscendBackend", "Qwen3_5ForCausalLM", "mtp")
        assert not skips(["stock", "AscendBackend"], "AscendBackend", "Other", "mtp")
        assert not skips(["sparse"], "AscendBackend", "GlmMoeDsaForCausalLM", "dspark")
        assert skips(["sparse"], "InPlaceOfFlash", "GlmMoeDsaForCausalLM", "dspark")
        assert not skips(["sparse"], "InPlaceOfFlash", "Other", "dspark")
        assert skips(["sparse"], "InPlaceOfFlash3", "Other", "dflash")
