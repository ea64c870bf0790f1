"""Hypothesis strategies for attention calls. Shapes are tiny, so that many examples fit."""

from dataclasses import dataclass, replace
from itertools import pairwise

from hypothesis import strategies as st

from ascend_attn import Geometry
from ascend_attn.layers.mask import OPTIONS
from ascend_attn.samples import LAYOUTS, Arrangement, Request, Sample
from ascend_attn.tiling import pipelined
from ascend_attn.tiling.candidates import candidates
from ascend_attn.tiling.choice import schedule_for
from ascend_attn.tiling.tiling import Tiling
from tests.kernels.support import (
    BF16,
    FP16,
    FP32,
    QUANTIZED,
    attend,
    by_request,
    chip_with,
    layer_options,
)

HEADS = [(4, 2), (1, 1), (2, 2), (3, 3), (2, 1), (3, 1), (8, 1), (8, 4), (10, 2), (7, 1), (18, 1)]
dtypes = st.sampled_from([FP32, FP32, BF16, FP16])
dims = st.sampled_from([16, 32, 48, 16, 32, 24, 5])
page_sizes = st.sampled_from([16, 32, 48, 128])
shards = st.tuples(st.integers(0, 1), st.integers(2, 3), st.sampled_from([1, 3, 16]))
cores = st.sampled_from([3, 1, 2, 4, 5, 7, 20])


def sometimes(values, otherwise):
    return st.integers(0, 2).flatmap(lambda n: values if n == 2 else st.just(otherwise))


@st.composite
def geometries(draw, kind="paged", local=True, **fixed):
    """`kind` is "paged", "varlen" or "mla"."""
    q_heads, kv_heads = draw(st.sampled_from(HEADS))
    fields = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": draw(dims)}
    fields |= {"dtype": draw(dtypes), "page_size": 0 if kind == "varlen" else draw(page_sizes)}
    fields["causal"] = draw(sometimes(st.just(False), True))
    if kind == "mla":
        fields |= {"kv_heads": 1, "latent": True, "rope_dim": draw(st.sampled_from([16, 0]))}
        fields["shard"] = draw(sometimes(shards, (0, 1)))
        fields["kv_dtype"] = draw(sometimes(st.sampled_from([None, *QUANTIZED[1:]]), None))
        return Geometry(**fields | fixed)
    fields["v_head_dim"] = draw(sometimes(dims, None))
    if kind == "paged":
        fields["kv_dtype"] = draw(sometimes(st.sampled_from(QUANTIZED), None))
    if local:
        sides = st.integers(-1, 70)
        fields["window_size"] = draw(sometimes(st.tuples(sides, sides), (-1, -1)))
        for option in (option for option in OPTIONS.values() if option.type is int):
            fields[option.name] = draw(sometimes(st.integers(1, 70), 0))
    return Geometry(**fields | fixed)


@st.composite
def layers(draw, geometry):
    """Arguments of `layer_options`."""
    if geometry.latent:
        return {"scales": draw(st.sampled_from(["tensor", "float"]))}
    return {
        "softcap": draw(sometimes(st.sampled_from([1.5, 30.0]), 0.0)),
        "alibi": draw(sometimes(st.just(True), False)),
        "sinks": draw(sometimes(st.sampled_from([0.0, 4.0, -30.0]), None)),
        "scales": draw(st.sampled_from(["channel", "head", "tensor", "float"])),
    }


# Lengths gather at the edges of pages and tiles.
contexts = st.integers(0, 150) | st.sampled_from([15, 16, 31, 32, 47, 63, 64, 127, 128, 255, 256])
query_lengths = (
    st.just(1) | st.integers(2, 5) | st.integers(6, 34) | st.sampled_from([8, 16, 17, 33, 131])
)
padding = st.sampled_from([Request(0, 0), Request(1, 0), Request(3, 0), Request(0, 20)])


@st.composite
def live_requests(draw):
    q_len = draw(query_lengths)
    if draw(st.integers(0, 9)) == 9:  # more queries than keys
        return Request(q_len, draw(st.integers(1, q_len)))
    return Request(q_len, q_len + draw(contexts))


def named(requests):
    return [request._replace(name=row) for row, request in enumerate(requests)]


def batches(most=4):
    rows = st.integers(0, 5).flatmap(lambda n: padding if n == 5 else live_requests())
    return st.lists(rows, min_size=1, max_size=most).map(named)


@st.composite
def prefix_trees(draw, page_size):
    """Requests on the branches of a random tree of pages, beside some that share nothing."""
    pages = max(1, 128 // page_size)
    paths = [()]
    for label in range(draw(st.integers(1, 3))):
        paths.append(draw(st.sampled_from(paths)) + (label,) * draw(st.integers(1, 3 * pages)))
    requests = []
    for path in draw(st.lists(st.sampled_from(paths[::-1]), min_size=3, max_size=10)):
        q_len = draw(st.sampled_from([1, 1, 1, 2, 4, 20]))
        # A sequence may end, and its queries may begin, inside the pages that it shares.
        suffix = draw(st.integers(q_len, 40) | st.integers(-page_size, q_len))
        requests.append(Request(q_len, max(q_len, len(path) * page_size + suffix), path))
    return named(draw(st.permutations(requests + draw(st.lists(padding, max_size=1)))))


arrangements = st.builds(
    Arrangement,
    layout=st.sampled_from(LAYOUTS),
    page_order=st.integers(0, 99),
    fused_q=st.booleans(),
    pad_tokens=st.sampled_from([0, 1, 9, 140]),
    pad_offsets=st.sampled_from(["repeat", "zero"]),
    freed_pages=st.booleans(),
)


def tilings(geometry, chip):
    """What `tune` may choose, and tiles so small that short sequences cross many of them."""
    spans = st.integers(1, 1 if geometry.batch_invariant and geometry.mask.hides_early_keys else 3)
    heights = (0, (16,), 16) if geometry.batch_invariant else (16, (16, 32), 32)
    tiny = st.builds(Tiling, *map(st.just, heights), st.just(16), spans, spans)
    choices = [tiny, st.sampled_from(candidates(geometry, chip, "automatic"))]
    if schedule_for(chip) == "pipelined":
        by_hand = tiny.map(lambda t: replace(t, options=pipelined.OPTIONS, schedule="pipelined"))
        choices += by_hand, st.sampled_from(candidates(geometry, chip, "pipelined"))
    return st.one_of(choices)


@dataclass(frozen=True)
class Call:
    geometry: Geometry
    layer: dict
    requests: list
    arrangement: Arrangement
    cores: int
    tiling: object

    def but(self, **changes):
        return replace(self, **changes)

    def sample(self):
        options = layer_options(self.geometry, **self.layer)
        return Sample(self.geometry, self.requests, self.arrangement, q_gain=2, **options)

    def attend(self, sample, **settings):
        return attend(sample, cores=self.cores, tiling=self.tiling, **settings)

    def results(self, **settings):
        sample = self.sample()
        return by_request(sample, self.attend(sample, **settings))


@st.composite
def calls(draw, kinds=("paged", "paged", "mla", "varlen"), shared=False, **fixed):
    geometry = draw(geometries(draw(st.sampled_from(kinds)), **fixed))
    requests = draw(prefix_trees(geometry.page_size) if shared else batches())
    count = draw(cores)
    tiling = draw(st.none() | tilings(geometry, chip_with(count, geometry)))
    return Call(geometry, draw(layers(geometry)), requests, draw(arrangements), count, tiling)


@st.composite
def chunks_of(draw, request):
    """The same tokens as several consecutive requests."""
    start = request.kv_len - request.q_len
    cuts = sorted(
        draw(st.sets(st.integers(start, request.kv_len), max_size=3)) | {start, request.kv_len}
    )
    return [request._replace(q_len=b - a, kv_len=b) for a, b in pairwise(cuts)]
