"""Attention equals its reference, and does not depend on how a batch is arranged."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_attn.samples import Request
from tests.kernels import strategies
from tests.kernels.strategies import calls
from tests.kernels.support import assert_same, attend, by_request, chip_with

twice_as_many = settings(max_examples=2 * settings().max_examples)


@pytest.mark.parametrize("kind", ["paged", "varlen", "mla"])
@twice_as_many
@given(data=st.data())
def test_it_equals_the_reference(kind, data):
    call = data.draw(calls([kind]))
    sample = call.sample()
    assert sample.mismatch(*call.attend(sample)) is None


@given(calls(), strategies.arrangements)
def test_page_order_and_layout_change_no_bit(call, other):
    moved = replace(call.arrangement, page_order=other.page_order + 100, layout=other.layout)
    assert_same(call.but(arrangement=moved).results(), call.results(), exactly=True)


@given(calls(), st.data())
def test_batch_order_does_not_matter(call, data):
    shuffled = data.draw(st.permutations(call.requests))
    assert_same(call.but(requests=shuffled).results(), call.results())


@given(calls(), st.lists(strategies.padding, min_size=1, max_size=4), strategies.arrangements)
def test_padding_does_not_matter(call, padding, arrangement):
    padded = call.but(requests=call.requests + padding, arrangement=arrangement)
    assert_same(padded.results(max_rows=40, max_tokens=700), call.results())


@given(calls(), strategies.cores)
def test_the_number_of_splits_does_not_matter(call, cores):
    assert_same(call.but(cores=cores + call.cores).results(), call.results())


@pytest.mark.parametrize("invariant", [False, True], ids=["closely", "bit for bit"])
@given(data=st.data())
def test_chunking_does_not_matter(invariant, data):
    asked = calls(causal=True, batch_invariant=invariant)
    call = data.draw(asked.filter(lambda c: c.geometry.mask.causal))  # an option may turn it off
    q_len = data.draw(strategies.query_lengths.filter(lambda n: n > 1))
    whole = Request(q_len, q_len + data.draw(strategies.contexts), name=0)
    chunks = data.draw(strategies.chunks_of(whole))
    outs, lses = zip(*(call.but(requests=[chunk]).results()[0] for chunk in chunks), strict=True)
    joined = {0: (torch.cat(outs), torch.cat(lses))}
    assert_same(joined, call.but(requests=[whole]).results(), exactly=invariant)


@pytest.mark.parametrize("shared", [False, True], ids=["apart", "on shared prefixes"])
@given(data=st.data())
def test_with_batch_invariance_rebatching_changes_no_bit(shared, data):
    kinds = ["paged", "mla"] if shared else ["paged", "mla", "varlen"]
    call = data.draw(calls(kinds, shared, batch_invariant=True))
    kept = data.draw(st.permutations(call.requests))[: data.draw(st.integers(1, 3))]
    others = [r._replace(name=100 + r.name) for r in data.draw(strategies.batches(2))]
    rebatched = call.but(requests=others + kept, arrangement=data.draw(strategies.arrangements))
    sample = call.sample()
    result = call.attend(sample)
    assert sample.mismatch(*result) is None
    before, after = by_request(sample, result), rebatched.results(max_rows=64, max_tokens=1024)
    names = before.keys() & after.keys()
    assert_same({n: after[n] for n in names}, {n: before[n] for n in names}, exactly=True)


@twice_as_many
@given(calls(["paged", "mla"], shared=True, local=False) | calls(["paged"], shared=True))
def test_prefix_trees_equal_the_reference(call):
    sample = call.sample()
    assert sample.mismatch(*call.attend(sample)) is None


def spoil(sample, row):
    """Put NaN into a request's queries, and into the keys and values that it alone uses."""
    sample.q[sample.tokens_of(row)] = torch.nan
    if sample.k.itemsize == 1:
        return
    if sample.geometry.page_size:
        table = [set(pages) for pages in sample.paging.table]
        own = list(table[row].difference(*table[:row], *table[row + 1 :]))
    else:
        own = slice(*sample.arguments["cu_seqlens_k"][row : row + 2].tolist())
    sample.k[own] = sample.v[own] = torch.nan


@given(calls() | calls(["paged", "mla"], shared=True, local=False), st.data())
def test_one_requests_nan_never_reaches_another(call, data):
    sample, row = call.sample(), data.draw(st.integers(0, len(call.requests) - 1))
    clean = by_request(sample, call.attend(sample))
    spoil(sample, row)
    spoilt = by_request(sample, call.attend(sample))
    for results in clean, spoilt:
        results.pop(call.requests[row].name, None)
    assert_same(spoilt, clean, exactly=True)


@given(calls(["paged", "mla"], shared=True, local=False), strategies.batches())
def test_a_plan_remembers_nothing_of_its_last_batch(call, other):
    """Also: the same batch gives the same bits on every run."""
    chip = chip_with(call.cores, call.geometry)
    first, second = call.sample(), call.but(requests=other).sample()
    plan = first.plan(chip=chip, tiling=call.tiling, max_rows=16, max_tokens=700)
    before = by_request(first, attend(first, plan))
    assert second.mismatch(*attend(second, second.refresh(plan))) is None
    assert_same(by_request(first, attend(first, first.refresh(plan))), before, exactly=True)
