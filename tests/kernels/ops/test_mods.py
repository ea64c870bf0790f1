"""Attention that users define, against the same rules in plain PyTorch."""

import pytest
import torch
import triton
import triton.language as tl  # noqa: F401  (the interpreter looks for it)

from ascend_attn import reference
from ascend_attn.examples import documents, prefix_lm, relative_bias, softcap, tree, window
from ascend_attn.layers import spans
from ascend_attn.mods import read
from ascend_attn.samples import Layer, Request, Sample, mismatch
from ascend_attn.samples.tensors import int32, normal
from ascend_attn_bench.check.graphs import captured
from tests.kernels.planning.test_large_batches import shared_tokens
from tests.kernels.support import (
    DEVICE,
    assert_right,
    attend,
    interpreted,
    kv_traffic,
    page_bytes,
    small,
)

REQUESTS = [(1, 90), (7, 45), (0, 0), (140, 150), (3, 3)]
SHARING = [Request(1 + row % 3, 644 + row, (0,) * 40) for row in range(5)]


def sample_of(module, requests=REQUESTS, geometry=None):
    layer = Layer(geometry or small()).with_mods(module)
    return Sample(layer.geometry, requests, q_gain=2, **layer.options())


def hide(scores, seen):
    return scores.masked_fill(~seen, -torch.inf)


def prefix_rule(scores, row, query, key, lengths):
    return hide(scores, (key <= query) | (key < lengths[row]))


def documents_rule(scores, row, query, key, starts):
    number = (
        torch.bucketize(key, starts[row], right=True),
        torch.bucketize(query, starts[row], right=True),
    )
    return hide(scores, (key <= query) & (number[0] == number[1]))


def tree_rule(scores, row, query, key, contexts, _):
    seen, first = key <= query, contexts[row]
    for draft, ancestors in enumerate([[], [0], [0, 1], [0, 1], [0], [0, 4], [0, 4]]):
        lineage = torch.isin(key - first, torch.tensor([draft, *ancestors]))
        seen &= (query != first + draft) | (key < first) | lineage
    return hide(scores, seen)


def bias_rule(scores, row, query, key, bias):
    return hide(scores + bias[:, (query - key).clamp(0, 31)], key <= query)


def spans_rule(scores, row, query, key, vector):
    seen = key <= query
    for first, last in vector[vector[row] : vector[row + 1]].view(-1, 2):
        seen |= (query >= first) & (query <= last) & (key >= first) & (key <= last)
    return hide(scores, seen)


RULES = {
    prefix_lm: prefix_rule,
    documents: documents_rule,
    tree: tree_rule,
    relative_bias: bias_rule,
    spans: spans_rule,
    softcap: lambda scores, row, query, key: hide(50 * torch.tanh(scores / 50), key <= query),
}


def by_rule(sample, rule):
    tensors, outputs = [each.cpu() for each in sample.arguments.get("mod_tensors", ())], []
    for row, (queries, keys, *_) in enumerate(sample.requests):
        pages = sample.paging.table[row]
        k, v = (
            c.cpu()[pages].flatten(0, 1)[:keys].repeat_interleave(2, 1) for c in sample.tensors[1:]
        )
        scores = torch.einsum("qhd,khd->hqk", sample.q.cpu()[sample.tokens_of(row)], k) / 4
        key = torch.arange(keys)
        scores = rule(scores, row, key[keys - queries :, None], key[None], *tensors)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(outputs)


@pytest.mark.parametrize("module", RULES, ids=lambda module: module.__name__)
def test_an_example_follows_its_rule(module, each_schedule):
    sample = sample_of(module)
    out, lse = attend(sample)
    assert mismatch("out", out, by_rule(sample, RULES[module]), 5e-5) is None
    assert sample.mismatch(out, lse) is None


def test_the_window_is_the_built_in_one(each_schedule):
    requests, geometry = [(130, 4400), (1, 4200)], small(2, 1, page_size=128)
    sample = sample_of(window, requests, geometry)
    built_in = Sample(small(2, 1, page_size=128, window_size=(4095, 0)), requests, q_gain=2)
    assert built_in.mismatch(*attend(sample)) is None


@interpreted
def test_bounds_skip_pages():
    sample = sample_of(documents, [(1, 1024)])
    assert kv_traffic(sample).total == 128 // 16 * page_bytes(sample)


def test_without_a_cache():
    assert_right(sample_of(tree, geometry=small(page_size=0)))


@triton.jit
def by_request_and_key(score, request, head, query, key, tensors):
    return score + read(tensors[0], request, key) * read(tensors[1], head) + 0.01 * (query % 7)


@triton.jit
def striped(request, head, query, key, tensors):
    return ((key + request + head) % 3 != 0) | (key == query)


def test_each_request_keeps_its_own_rules_on_a_shared_prefix(each_schedule):
    tensors = [normal([0], 5, 700), normal([1], 4).bfloat16()]  # the first takes several windows
    mods = {"score_mod": by_request_and_key, "mask_mod": striped, "mod_tensors": tensors}
    sample = Sample(small(), SHARING, **mods)

    def rule(scores, row, query, key, by_key, by_head):
        scores = scores + by_key[row, key] * by_head.float()[:, None, None] + 0.01 * (query % 7)
        stripes = (key + row + torch.arange(4)[:, None, None]) % 3 != 0
        return hide(scores, (key <= query) & (stripes | (key == query)))

    plan = sample.plan()
    assert shared_tokens(plan)
    assert mismatch("out", attend(sample, plan)[0], by_rule(sample, rule), 5e-5) is None


@pytest.mark.parametrize("page_size", [16, 0])
def test_alibi_slopes_for_each_request(page_size, each_schedule):
    requests = [*SHARING, (0, 0), (140, 150)]
    slopes = normal([2], len(requests), 4).abs() / 20
    sample = Sample(small(page_size=page_size), requests, alibi_slopes=slopes)
    plan = sample.plan()
    assert bool(shared_tokens(plan)) == bool(page_size)
    assert_right(sample, plan)
    alone = reference.varlen_attention if not page_size else reference.paged_attention
    last = alone(*sample.tensors, **sample.arguments | {"alibi_slopes": slopes[-1].to(DEVICE)})
    assert mismatch("out", sample.expected[0][-140:], last[-140:], 5e-5) is None


def test_a_graph_sees_new_values_in_the_tensors(automatic):
    sample = sample_of(tree, [(7, 45), (3, 30)])
    plan, (contexts, _) = sample.plan(), sample.arguments["mod_tensors"]
    before = sample.run(plan=plan)
    with captured(DEVICE) as graph:
        out = sample.run(plan=sample.refresh(plan))
    contexts += 1
    graph.replay()
    assert sample.mismatch(out) is None and not torch.equal(out, before)


@triton.jit
def wild(request, query, tensors):
    return read(tensors[0], request, 0), read(tensors[0], request, 1)


def test_bounds_cannot_lead_outside_the_cache(each_schedule):
    sides = int32([[-5, 2**31 - 1], [2**31 - 1, 3], [0, 0], [-(2**31), -(2**31)], [9, 1]])
    assert_right(Sample(small(key_bounds=wild), REQUESTS, mod_tensors=[sides]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"score_mod": lambda *_: 0}, r"score_mod must be a @triton.jit function of \(score, "),
        ({"mask_mod": wild}, "mask_mod must be"),
        ({"mod_tensors": [torch.zeros(1)]}, "needs a score_mod"),
        ({"mask_mod": striped, "mod_tensors": torch.zeros(1)}, "a tuple of tensors"),
        ({"mask_mod": striped, "mod_tensors": [torch.zeros(2, 2, 2, device=DEVICE)]}, "or matrix"),
        ({"mask_mod": striped, "mod_tensors": [torch.zeros(2).long()]}, "torch.int64"),
        ({"alibi_slopes": torch.zeros(2, 4)}, r"shape \(5, 4\)"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Sample(small(), REQUESTS).run(**arguments)


def test_a_plan_refuses_tensors_that_changed_since_its_refresh():
    sample = sample_of(prefix_lm)
    plan = sample.plan()
    sample.arguments["mod_tensors"][0] += 1
    with pytest.raises(ValueError, match=r"mod_tensors\[0\] was written"):
        sample.run(plan=plan)


def test_no_window_may_be_given_as_none():
    assert small(window_size=None) == small()
