"""The estimate follows the kernels that ship: it counts and computes what they really do."""

import pytest

from ascend_attn.chips import CHIPS
from ascend_attn.launch import intercept
from ascend_attn_bench.compiler.variant import runtime_arguments
from ascend_attn_bench.estimate import estimate
from ascend_attn_bench.estimate.device import Device
from ascend_attn_bench.simulator.memory import GlobalMemory
from ascend_attn_bench.workloads.batches import long_tailed, shared_prefix, uniform
from ascend_attn_bench.workloads.inputs import Inputs
from ascend_attn_bench.workloads.models import model_layers

# Shapes that the gate's tests compile too.
SHAPES = [("910B3", "qwen3-8b", 2), ("A5", "qwen3-8b", 2)]


def contents(memory):
    return [buffer.memory.bytes.tobytes() for buffer in memory.buffers.values()]


@pytest.mark.parametrize(("chip", "model", "tp"), SHAPES)
def test_the_compiled_planner_writes_what_the_interpreter_writes(chip, model, tp):
    """Both start from the same memory. They share nothing but the planner's source."""
    (layer,), computed = model_layers(model, tp=tp), []

    def run_both(launch):
        device, tensors = Device(launch, CHIPS[chip]), GlobalMemory(runtime_arguments(launch))
        assert not device.translation.guessed
        if device.translation.computes:
            for block in range(device.blocks):
                device.count(block, {})
            computed.append(contents(device.memory) != contents(tensors))
        launch.run()
        if device.translation.computes:
            assert contents(device.memory) == contents(tensors)

    with intercept(run_both):
        Inputs(layer, shared_prefix(12, 2048, 100, groups=2)).plan(chip=CHIPS[chip])
    assert any(computed)


@pytest.mark.parametrize(("chip", "model", "tp"), SHAPES)
@pytest.mark.parametrize(
    "batch",
    [uniform(1, 100_000), long_tailed(24, 20_000), uniform(80, 300)],
    ids=["one", "tail", "short"],
)
def test_compiled_decode_reads_each_key_once(chip, model, tp, batch):
    (layer,), launches = model_layers(model, tp=tp), []
    inputs = Inputs(layer, batch)
    plan = inputs.plan(chip=CHIPS[chip])
    with intercept(launches.append):
        inputs.attend(plan)
    attend, merge = (estimate(launch, CHIPS[chip]) for launch in launches)
    needed = sum(batch.kv_lens) * layer.geometry.kv_heads * 128 * 2
    # The pipelined schedule loads the last tile of keys whole.
    tiles = sum(-(-keys // 128) for keys in batch.kv_lens) * 128 / sum(batch.kv_lens)
    assert attend.bytes_read["k"] == pytest.approx(needed * (tiles if plan.ring else 1), rel=0.02)
    assert attend.bytes_read["v"] == pytest.approx(needed, rel=0.02)
    assert sum(each.bytes_written.get("out", 0) for each in (attend, merge)) == inputs.out.nbytes
    assert not attend.guessed
    assert not merge.guessed


def test_a_latent_tile_that_the_next_stage_reads_again_is_still_in_the_cache():
    (layer, _), launches, chip = model_layers("deepseek-v3", tp=8), [], CHIPS["A5"]
    inputs = Inputs(layer, uniform(32, 16384))
    plan = inputs.plan(chip=chip)
    with intercept(launches.append):
        inputs.attend(plan)
    result = estimate(launches[0], chip)
    assert result.bytes_read["k"] == pytest.approx(2 * inputs.k.nbytes, rel=0.02)
    assert result.hbm_bytes == pytest.approx(inputs.k.nbytes + inputs.v.nbytes, rel=0.02)
