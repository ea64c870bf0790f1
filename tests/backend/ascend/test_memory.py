"""vLLM's profile run sees all the memory that attention takes afterwards."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ascend_attn import Plan
from ascend_attn.launch import intercept
from tests.backend.ascend.engine import POSITIONS, Engine, graphs, speculation
from tests.backend.cpu.deepseek import add_mtp_layer, save_deepseek
from tests.backend.cpu.models import prompts, save_model
from tests.peak_memory import PeakMemory

LAUNCHER = 3 << 20  # bytes for each program
K = 1024


def profiled(folder, **options):
    """An engine, the plans that it serves with, and the memory of its profile run."""
    from triton.runtime.interpreter import InterpretedFunction
    from vllm_ascend.worker.v2.model_runner import NPUModelRunner
    from vllm_ascend.worker.worker import NPUWorker

    memory, plans = PeakMemory(), []
    determine, run = NPUWorker.determine_available_memory, NPUModelRunner._dummy_run
    allocate = Plan.__init__

    def dummy_run(*args, **options):
        memory.throughout = memory.held
        return run(*args, **options)

    def determine_available_memory(worker):
        watched = mock.patch.object(NPUModelRunner, "_dummy_run", dummy_run)
        with memory, watched, mock.patch.object(Plan, "__init__", allocate):
            return determine(worker)

    def compiled(kernel, *args, **options):
        size = LAUNCHER if kernel.__name__ == "attend_kernel" else -1
        return SimpleNamespace(metadata=SimpleNamespace(workspace_size=size))

    def noted(plan, *args, **settings):
        if settings.get("workspace") is not None:  # the self-check's plans are soon gone
            plans.append(plan)
        allocate(plan, *args, **settings)

    NPUWorker.determine_available_memory = determine_available_memory
    Plan.__init__ = noted
    InterpretedFunction.warmup = compiled
    return Engine(folder, **options), plans, memory


def bytes_of(plans):
    tensors = [each for plan in plans for each in (*plan.buffers, plan._counts, plan._matches)]
    parts = [part for plan in plans for part in (*(plan.ring or ()), *(plan.diagonal or ()))]
    tensors += [part for part in parts if part is not None]
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("model", ["several cache groups", "a draft model", "MLA with MTP"])
def test_plans_and_the_launchers_workspace_are_held_throughout(tmp_path, model):
    from tests.backend.ascend.probe_model import save_probe

    options, workspaces = graphs("FULL_DECODE_ONLY", [4]), 2
    if model == "several cache groups":
        save_probe(tmp_path, {}, *[{"window": 8}] * 3, {"window": 8, "shares": 1})
    elif model == "a draft model":
        save_model(tmp_path, "Qwen3ForCausalLM", **POSITIONS)
        options, workspaces = speculation("draft_model", model=str(tmp_path)), 1
    else:
        target = save_deepseek(tmp_path)
        add_mtp_layer(tmp_path, target)
        options |= speculation("mtp")
    engine, plans, memory = profiled(tmp_path, **options)
    engine.complete(prompts(5), max_tokens=2)
    needed = bytes_of(plans) + workspaces * plans[0].chip.cores * LAUNCHER
    assert len(plans) > 1
    assert needed <= memory.throughout <= needed + (1 << 20)
    assert memory.held < 1 << 20


def test_the_largest_mla_prefill_is_seen(tmp_path):
    save_deepseek(tmp_path)
    engine, _, profile = profiled(tmp_path)
    impl = engine.layers[0].impl
    prefill = prefill_memory(impl, impl.context_chunk(), new=96, context=3 * impl.context_chunk())
    assert prefill <= profile.peak - profile.throughout


@pytest.mark.parametrize("heads", [16, 128])
def test_mla_prefill_peaks_below_stocks_and_within_its_reservation(heads):
    from vllm_ascend.attention.mla_v1 import AscendMLAImpl

    from ascend_attn_vllm.ascend.mla import MlaImpl
    from ascend_attn_vllm.ascend.mla_prefill import chunk_tokens, peak_bytes

    ours, stock = deepseek_layer(MlaImpl, heads), deepseek_layer(AscendMLAImpl, heads)
    expanded, _ = ours.expanded_geometries()
    chunk = chunk_tokens(ours, expanded, 64 * K)
    for new, context in ((8 * K, 128 * K), (8 * K, 0), (8 * K, 128), (16, 128 * K), (16, 128)):
        peak = prefill_memory(ours, chunk, new, context)
        assert peak <= prefill_memory(stock, 64 * K, new, context)
        assert peak <= peak_bytes(ours, expanded, new, chunk)
    assert peak_bytes(ours, expanded, 8 * K, chunk) < 1.1 * prefill_memory(
        ours, chunk, 8 * K, chunk
    )


def deepseek_layer(impl_class, heads):
    impl = object.__new__(impl_class)
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    vars(impl).update(sizes, num_heads=heads, qk_head_dim=192, v_head_dim=128, scale=0.1)
    vars(impl).update(head_padding=0, use_quant_flashmla=False, fa_quant_layer=False)
    vars(impl).update(dcp_world_size=1)
    impl.vllm_config = SimpleNamespace(
        model_config=SimpleNamespace(dtype=torch.bfloat16),
        cache_config=SimpleNamespace(block_size=128),
    )
    return impl


def prefill_memory(impl, chunk, new, context):
    """The peak of one request's prefill, on meta tensors. CANN's own workspaces are left out."""
    import torch_npu

    from ascend_attn_vllm.ascend.mla_prefill import ExpandedAttention

    def empty(*shape, dtype=impl.vllm_config.model_config.dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def attention(query, key, value, **_):
        return empty(new, heads, impl.v_head_dim), empty(new, heads, 1, dtype=torch.float32)

    heads, nope, rope = impl.num_heads, impl.qk_nope_head_dim, impl.qk_rope_head_dim
    torch_npu.npu_fused_infer_attention_score = attention
    torch_npu.npu_attention_update = lambda lses, outs, _: (torch.empty_like(outs[0]), None)
    torch_npu.npu_gather_pa_kv_cache = lambda *_, **__: None
    impl.kv_b_proj = lambda latent: [empty(len(latent), heads * (nope + impl.v_head_dim))]

    sizes = [min(chunk, context - start) for start in range(0, context, chunk)]
    lengths = empty(len(sizes), 1, dtype=torch.int32)
    chunks = SimpleNamespace(
        seq_tot=sizes,
        starts=lengths,
        chunk_seq_lens_npu=lengths,
        cu_seq_lens=empty(len(sizes), 2, dtype=torch.int32),
        chunk_actual_seq_lengths_kv_list=sizes,
    )
    prefill = SimpleNamespace(
        query_start_loc=empty(2, dtype=torch.int32),
        actual_seq_lengths_q=[new],
        block_table=empty(1, K, dtype=torch.int32),
        chunked_context=chunks if context else None,
        attn_mask=None,
    )
    step = SimpleNamespace(prefill=prefill)
    caches = empty(K, 128, 1, impl.kv_lora_rank), empty(K, 128, 1, rope)
    with intercept(lambda launch: None):
        if hasattr(impl, "expanded_geometries"):
            limits = {"max_rows": 1, "max_tokens": new, "device": "meta"}
            step.expanded = ExpandedAttention(
                *(Plan(g, **limits) for g in impl.expanded_geometries())
            )
            step.expanded.refresh(prefill)
        with PeakMemory() as memory:
            q_nope, q_pe = empty(new, heads, nope + rope).split((nope, rope), -1)
            k_nope, value = empty(new, heads, nope + impl.v_head_dim).split(nope, -1)
            k_pe = empty(new, 1, rope).expand(-1, heads, -1)
            impl._forward_prefill(q_nope, q_pe, k_nope, k_pe, value, caches, step)
    return memory.peak
