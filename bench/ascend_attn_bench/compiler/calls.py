"""The kernel variants that a layer's real calls launch."""

import os
from unittest.mock import patch

import ascend_attn
from ascend_attn.chips import Chip
from ascend_attn.launch import Launch, intercept
from ascend_attn.samples import Layer
from ascend_attn.tiling.tiling import Tiling
from ascend_attn_bench.compiler.variant import variant_key
from ascend_attn_bench.workloads.batches import prefill, uniform
from ascend_attn_bench.workloads.inputs import Inputs


def variants_of(layer: Layer, chip: Chip, tiling: Tiling | None = None) -> list[Launch]:
    """Plan, write the cache and attend, with nothing run. `layer.lse` adds the calls with one."""
    launches: list[Launch] = []
    with patch.dict(os.environ, ASCEND_ATTN_CHIP=chip.name), intercept(launches.append):
        inputs = Inputs(layer, uniform(3, 300) + prefill(200))
        plan = inputs.plan(chip=chip, tiling=tiling)
        if layer.geometry.paged and not layer.geometry.latent:
            inputs.write()
        inputs.attend(plan)
        if layer.lse:
            state = inputs.attend(plan, return_softmax_lse=True)
            for first in state[0], state[0].float():
                ascend_attn.merge_attn_states(first, state[1], *state, return_softmax_lse=True)
    return list({variant_key(launch): launch for launch in launches}.values())
