"""The start-up self-check passes the real kernels, and steps round an injected fault."""

from collections import Counter

import pytest
import torch
import triton.language as tl

from ascend_attn import selfcheck
from ascend_attn.chips import current_chip
from ascend_attn.device import join
from ascend_attn.device.attend.call import Scoring
from ascend_attn.device.attend.pipelined import strips
from ascend_attn.launch import intercept
from ascend_attn.pieces import pieces
from ascend_attn.samples import Layer, Sample, WriteSample
from ascend_attn.telling import long_batches, telling_batch
from ascend_attn.tiling import tuned
from ascend_attn.tiling.tiling import Tiling
from tests.kernels.memory_check import named_tensors
from tests.kernels.support import (
    BF16,
    DEVICE,
    assert_right,
    interpreted,
    latent,
    launches_of,
    layer_options,
    small,
)

INT8 = small(page_size=128, dtype=BF16, kv_dtype=torch.int8)
LAYERS = {
    "plain": (small(page_size=128, dtype=BF16), {}),
    "options": (small(window_size=(40, 0)), {"softcap": 30.0, "alibi": True, "sinks": 9}),
    "int8 by channel": (INT8, {"scales": "channel"}),
    "int8 by number": (INT8, {"scales": "float"}),
    "mla": (latent(page_size=128), {}),
    "encoder": (small(page_size=0, causal=False), {}),
}
pytestmark = pytest.mark.usefixtures("nothing_checked_yet")


def options_of(name):
    geometry, layer = LAYERS[name]
    return geometry, layer_options(geometry, **layer)


def variant(launch):
    """What the compiler specialises a launch on, but for integers."""
    constants = {n for n, kind in launch.kernel.fn.__annotations__.items() if kind is tl.constexpr}

    def form(value):
        if isinstance(value, tuple):
            return tuple(map(form, value))
        return (
            repr(value) if isinstance(value, tl.constexpr) else getattr(value, "dtype", type(value))
        )

    named = zip(launch.kernel.arg_names, launch.args, strict=True)
    return launch.kernel, tuple(v if name in constants else form(v) for name, v in named)


def observed(call, tamper=lambda launch: launch.run()):
    launches = []
    with intercept(lambda launch: (launches.append(launch), tamper(launch))):
        call()
    return launches


@pytest.mark.parametrize("name", LAYERS)
def test_it_passes_and_launches_the_variants_that_a_server_will(name):
    geometry, options = options_of(name)
    checked = observed(lambda: selfcheck.check(geometry, DEVICE, **options))
    sample = Sample(geometry, [(1, 9)] * 3, **options)
    served = launches_of(lambda: sample.run(plan=sample.plan(max_rows=256, max_tokens=8192)))
    if geometry.page_size and not geometry.latent:
        descales = {key: value for key, value in options.items() if "descale" in key}
        served += launches_of(WriteSample(geometry, **descales).run)
    assert set(map(variant, checked)) == set(map(variant, served))


@pytest.mark.parametrize("heads", [(16, 8), (16, 1)], ids=str)
def test_its_batch_takes_every_tile_shape_and_is_split_and_shared(heads):
    geometry = small(*heads, 128, 128, BF16)
    plan = Sample(geometry, telling_batch(geometry, current_chip())).plan()
    tasks_by_shape = plan.buffers.queues[:, 0, 2]
    assert tasks_by_shape.all()
    units = Counter((piece.tokens, piece.heads) for piece in pieces(plan))
    split = {len(tokens) for (tokens, _), count in units.items() if count > 1}
    assert split >= {1, 4} and max(split) > 4  # a decode, the four that share, and longer ones


@interpreted
@pytest.mark.parametrize("heads", [(32, 8), (8, 1)], ids=str)
def test_the_long_batches_take_every_form_of_every_tile_and_the_join_by_rows(heads, monkeypatch):
    geometry, taken = small(*heads, 16, 128, BF16), set()
    prepare, join_row = strips._prepare, join._join_row

    def noted(call, round, row, scores, scale, masked, tile, const):
        taken.add((tile.kind, tile.tokens, int(round.form)))
        return prepare(call, round, row, scores, scale, masked, tile, const)

    monkeypatch.setattr(strips, "_prepare", noted)
    monkeypatch.setattr(join, "_join_row", lambda *args: taken.add("rows") or join_row(*args))
    for batch in long_batches(geometry, current_chip()):
        sample = Sample(geometry, batch)
        assert_right(sample, plan := sample.plan())
    tiles = plan.constants_for(Scoring(1.0)).tiles
    assert taken == {"rows", *((t.kind, t.tokens, i) for t in tiles for i in range(len(t.forms)))}


def test_each_variant_is_checked_once():
    geometry, options = options_of("options")
    assert observed(lambda: selfcheck.check(geometry, DEVICE, **options))
    options["sinks"] = options["sinks"] + 1
    assert not observed(lambda: selfcheck.check(geometry, DEVICE, **options))


@pytest.mark.parametrize(
    ("kernel", "argument", "operation"),
    [
        ("write_kernel", "v", "reshape_and_cache"),
        ("attend_kernel", "plan.partial", "attention"),
        ("join_kernel", "out", "attention"),
        ("join_kernel", "lse", "attention"),
        ("merge_kernel", "out", "merge_attn_states"),
    ],
)
def test_a_faulty_kernel_is_reported_with_its_variant(kernel, argument, operation):
    def come_out_a_tenth_too_high(launch):
        launch.run()
        if launch.kernel.fn.__name__ == kernel:
            arguments = zip(launch.kernel.arg_names, launch.args, strict=True)
            dict(pair for each in arguments for pair in named_tensors(*each))[argument].mul_(1.1)

    def check():
        selfcheck.check(small(2, 1, dtype=BF16), DEVICE, softcap=30.0, return_softmax_lse=True)

    with pytest.raises(selfcheck.SelfCheckError, match=f"{operation} .* 2/1x16 page 16 softcap"):
        observed(check, come_out_a_tenth_too_high)


WIDE = small(2, 1, 128, 128, BF16)


def faulty(kernel, applies, fault="overflow"):
    """A device on which some variants of a kernel do not compile, or lose their scale."""

    def run(launch):
        if launch.kernel.fn.__name__ != kernel or not applies(launch.args[-1]):
            launch.run()
        elif fault == "overflow":
            raise RuntimeError("ub overflow")
        else:
            args = [a._replace(scale=0.0) if hasattr(a, "scale") else a for a in launch.args]
            launch._replace(args=tuple(args)).run()

    return intercept(run)


def prepared(*layers):
    log = []
    selfcheck.prepare(layers, DEVICE, True, log.append)
    return log


@pytest.mark.parametrize(("fault", "cause"), [("overflow", "ub overflow"), ("wrong", "differ")])
@pytest.mark.parametrize(("most_rows", "steps"), [(64, 1), (16, 2)])
def test_attention_goes_to_the_next_safer_variant(fault, cause, most_rows, steps, automatic):
    with faulty("attend_kernel", lambda const: const.tiles[-1].rows > most_rows, fault):
        log = prepared(Layer(WIDE))
        assert_right(Sample(WIDE, [(1, 300), (70, 90)]))
    assert len(log) == steps
    assert all("safer variant of attention for 2/1x128" in line and cause in line for line in log)


@interpreted
def test_the_pipelined_schedule_gives_way_to_the_automatic_one():
    with faulty("attend_kernel", lambda const: const.pipelined, "wrong"):
        assert len(prepared(Layer(WIDE))) == 1
        sample = Sample(WIDE, [(1, 300), (70, 90)])
        assert_right(sample)
    assert sample.plan().tiling.schedule == "automatic" and sample.plan().ring is None


def test_a_faulty_prefix_search_is_left_out(automatic):
    with faulty("match_kernel", lambda const: True):
        assert len(prepared(Layer(small()))) == 2
        assert_right(Sample(small(), [(1, 300), (3, 90)]))


def test_the_write_and_the_merge_step_down_by_themselves():
    geometry = small(32, 32, 128, 16, BF16)
    with faulty("merge_kernel", lambda const: const.heads > 4):
        merges = prepared(Layer(geometry, lse=True))
    assert merges and all("merge_attn_states" in line for line in merges)
    selfcheck._attempt.cache_clear()
    with faulty("write_kernel", lambda const: const.token_heads > 16):
        writes = prepared(Layer(geometry))
    assert writes and all("reshape_and_cache" in line for line in writes)


def test_tuned_tiles_give_way_to_the_built_in_ones(tmp_path, monkeypatch, each_schedule):
    built_in = Sample(WIDE, [(1, 1)]).plan().tiling
    monkeypatch.setenv(tuned.VARIABLE, str(tmp_path / "tiles.json"))
    tiling = Tiling(0, (48,), 48, 128, schedule=built_in.schedule)
    tuned.save(tmp_path / "tiles.json", {(current_chip().name, WIDE): tiling})
    with faulty("attend_kernel", lambda const: const.tiles[-1].rows == 48):
        assert len(prepared(Layer(WIDE))) == 1
    assert Sample(WIDE, [(1, 1)]).plan().tiling == built_in


def test_a_layer_is_checked_again_when_another_changes_its_tiles():
    checked = set()

    def run(launch):
        if launch.kernel.fn.__name__ == "attend_kernel":
            arguments = dict(zip(launch.kernel.arg_names, launch.args, strict=True))
            capped, rows = arguments["scoring"].softcap, arguments["const"].tiles[-1].rows
            if capped and rows > 64:
                raise RuntimeError("ub overflow")
            checked.add((capped, rows))
        launch.run()

    with intercept(run):
        prepared(Layer(WIDE), Layer(WIDE, softcap=30.0))
    assert checked == {(None, 128), (None, 64), (30.0, 64)}


def test_it_stops_when_no_variant_is_left():
    message = "no variant of attention for 2/1x128 works.*ub overflow"
    stops = pytest.raises(selfcheck.SelfCheckError, match=message)
    with faulty("join_kernel", lambda const: True), stops:
        prepared(Layer(WIDE))
