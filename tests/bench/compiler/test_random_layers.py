"""Layers that no table names pass the compile gate, with on-chip memory to spare.

The first runs by default, and `-m slow` runs the rest.
"""

import random

import pytest
import torch

from ascend_attn import Geometry
from ascend_attn.chips import CHIPS
from ascend_attn.layers.mask import OPTIONS, Mask
from ascend_attn.samples import Layer
from ascend_attn.tiling.budget import may_idle_a_unit
from ascend_attn_bench.compiler import compile_launch
from ascend_attn_bench.compiler.calls import variants_of
from ascend_attn_bench.compiler.findings import IDLE_UNIT

QUICK, ALL = 1, 240
HEADROOM = 0.05  # of a vector unit's buffer


def draw(seed):
    rng = random.Random(seed)

    def sometimes(value, chance=0.25):
        return value if rng.random() < chance else type(value)()

    chip = CHIPS[rng.choice([*CHIPS, "A5", "A5"])]
    dtype = rng.choice([torch.bfloat16] * 4 + [torch.float16, torch.float32])
    size = rng.choice([64, 128, 128, 256, rng.randrange(16, 513, 16), rng.randrange(16, 257, 16)])
    page = rng.choice([128, 128, 128, 0, 16, 32, 48, 64, 256, 544])
    sizes = {name: sometimes(rng.choice([7, 128, 4096]), 0.4 / len(OPTIONS)) for name in OPTIONS}
    common = {"mask": Mask.of(rng.random() < 0.85, **sizes), "batch_invariant": rng.random() < 0.1}
    if page and rng.random() < 0.12:
        heads, size = rng.choice([4, 8, 10, 16, 20, 32, 64, 128]), rng.choice([256, 512, 512])
        latent = {"latent": True, "rope_dim": rng.choice([0, 32, 64, 64])}
        latent["batch_invariant"] = common["batch_invariant"]
        return Layer(Geometry(heads, 1, size, page, dtype, **latent), lse=rng.random() < 0.3), chip
    kv_heads = rng.choice([1, 1, 2, 2, 3, 4, 5, 8, 8, 16])
    group = rng.choice([1, 2, 3, 4, 5, 6, 7, 8, 12, 16] + [24, 32, 48, 64, 71] * (kv_heads < 3))
    kv_dtype = rng.choice([torch.int8, torch.float8_e4m3fn][: 1 + chip.fp8])
    kv_dtype = kv_dtype if page and rng.random() < 0.25 else dtype
    v_size = sometimes(rng.choice([64, 96, 128, 256]), 0.15) or size
    halves = ["alibi_slopes", "sinks", "k_descale", "v_descale"]
    layer = Layer(
        Geometry(group * kv_heads, kv_heads, size, page, dtype, kv_dtype, v_size, **common),
        softcap=sometimes(rng.choice([30.0, 50.0, 1000.0])),
        alibi=sometimes(True, 0.2),
        sinks=sometimes(True),
        scales=(rng.choice(["float", "tensor", "head", "channel"]),) * 2,
        lse=sometimes(True),
        dtypes=sometimes(tuple((name, dtype) for name in halves)),
    )
    return layer, chip


def cases():
    for seed in range(ALL):
        layer, chip = draw(seed)
        marks = () if seed < QUICK else pytest.mark.slow
        yield pytest.param(layer, chip, id=f"{seed}: {layer} on {chip.name}", marks=marks)


@pytest.mark.parametrize(("layer", "chip"), list(cases()))
def test_it_passes_with_headroom(layer, chip):
    known = [IDLE_UNIT] if may_idle_a_unit(layer.geometry, chip) else []  # see compile-gate.md
    for launch in variants_of(layer, chip):
        compiled = compile_launch(launch, chip)
        assert [f for f in compiled.findings if f.kind not in known] == [], launch.kernel.__name__
        room = (1 - HEADROOM) * chip.unified_buffer
        assert compiled.alive.get("ub", 0) <= room, launch.kernel.__name__
