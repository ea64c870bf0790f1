"""torch.compile as vllm-ascend configures it: the real npugraph_ex, and the three fusion passes."""

from collections import Counter
from itertools import chain

from tests.backend.ascend.checkpoints import quantize_linears
from tests.backend.ascend.defaults import install_runtime, start_engine
from tests.backend.ascend.engine import POSITIONS
from tests.backend.ascend.wheel import record_compiled_operators
from tests.backend.cpu.models import prompts, save_model

ATTENTION = "vllm.unified_attention_with_output.default"


def make_fusable(layer_name):
    """Have one Qwen3 layer pass its head counts to `view`, as the QK-norm pattern requires.

    vllm-ascend's own Qwen3 forward passes -1 there, which its pattern does not match.
    """
    from vllm_ascend.patch.worker.patch_qwen3vl import Qwen3Attention

    stock_forward = Qwen3Attention.forward

    def forward(self, positions, hidden_states):
        if self.attn.layer_name != layer_name:
            return stock_forward(self, positions, hidden_states)
        qkv, _ = self.qkv_proj(hidden_states)
        query, key, value = qkv.split([self.q_size, self.kv_size, self.kv_size], -1)
        tokens = qkv.shape[0]
        query = self.q_norm(query.view(tokens, self.num_heads, self.head_dim)).view(query.shape)
        key = self.k_norm(key.view(tokens, self.num_kv_heads, self.head_dim)).view(key.shape)
        return self.o_proj(self.attn(*self.rotary_emb(positions, query, key), value))[0]

    Qwen3Attention.forward = forward


def test_qwen3_with_fused_norms_in_the_default_graph_mode(tmp_path, torch_npu_package):
    install_runtime(torch_npu_package)
    model = save_model(tmp_path, "Qwen3ForCausalLM", head_dim=128, **POSITIONS)
    quantize_linears(tmp_path, model, *(f"1.self_attn.{kind}_proj" for kind in "qkv"))
    graphs = record_compiled_operators()
    make_fusable("model.layers.1.self_attn.attn")

    engine = start_engine(tmp_path, quantization="ascend")

    assert "takes 2 of 2 layers" in engine.log
    assert engine.runner.compilation_config.cudagraph_mode.name == "FULL_AND_PIECEWISE"
    assert len(graphs) == 3  # split at each attention layer
    operator_counts = Counter(chain(*graphs))
    assert operator_counts["vllm.qkv_rmsnorm_rope.default"] == 1
    assert operator_counts["vllm.npu_rotary_embedding.default"] == 1
    assert operator_counts["npu.npu_add_rms_norm_dynamic_quant.default"] == 1
    engine.assert_matches(model, prompts(9, 4, 20))  # 3 decodes are padded to 4
    assert engine.replays == 3
    engine.assert_matches(model, prompts(3, seed=1), max_tokens=1)
    assert engine.replays == 3 + len(graphs)  # a prefill that fits the piecewise graphs


def test_attention_inside_the_compiled_graph_with_fused_muls_add(tmp_path, torch_npu_package):
    """The pass matches `x * routed_scaling_factor + y`, which Granite has without experts."""
    install_runtime(torch_npu_package)
    scales = {"residual_multiplier": 0.5, "routed_scaling_factor": 0.5}
    model = save_model(
        tmp_path, "GraniteForCausalLM", attention_multiplier=0.125, **scales, **POSITIONS
    )
    graphs = record_compiled_operators()

    engine = start_engine(tmp_path, {"cudagraph_mode": "FULL_DECODE_ONLY"})

    assert "takes 2 of 2 layers" in engine.log
    [operators] = graphs
    assert operators.count(ATTENTION) == 2
    assert operators.count("vllm.muls_add.default") == 4
    engine.assert_matches(model, prompts(9, 4, 20))
    assert engine.replays == 3
