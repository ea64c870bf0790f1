"""A latent cache that several ranks hold in turn."""

import numpy as np
import pytest
import torch

from ascend_attn import merge_attn_states, mla_attention
from ascend_attn.layers.shard import Shard
from ascend_attn.samples import Request, Sample
from ascend_attn.samples.tensors import int32
from tests.kernels.planning.test_large_batches import shared_tokens
from tests.kernels.support import DEVICE, assert_right, latent, small


@pytest.mark.parametrize("interleave", [1, 3, 16])
def test_the_shards_of_all_ranks_merge_into_the_whole(interleave, automatic):
    """The keys are dealt out here, and not by `Shard`."""
    lengths = [(4, 70), (1, 1), (2, 2), (20, 33)]
    whole, merged = Sample(latent(), lengths), None
    q_nope, q_pe, *caches = whole.tensors
    table = whole.arguments["block_table"]
    for rank in range(3):
        own = (torch.arange(table.shape[1] * 16) // interleave % 3 == rank).to(DEVICE)
        shards = [cache[table].flatten(1, 2)[:, own] for cache in caches]
        pages = [torch.nn.functional.pad(s, (0, 0, 0, 0, 0, 48 - s.shape[1])) for s in shards]
        given = {
            "shard": (rank, 3, interleave),
            "block_table": int32([[0], [1], [2], [3]]).to(DEVICE),
        }
        part = mla_attention(
            q_nope, q_pe, *pages, **whole.arguments | given, return_softmax_lse=True
        )
        merged = merge_attn_states(*merged, *part, return_softmax_lse=True) if merged else part
    assert whole.mismatch(*merged) is None


def test_a_shard_shares_prefixes():
    requests = [Request(1 + row % 2, 2 * 640 + 3 + row, (0,) * 40) for row in range(5)]
    sample = Sample(latent(shard=(1, 2, 4)), requests)
    plan = sample.plan()
    assert shared_tokens(plan)
    assert_right(sample, plan)


def test_position_is_the_inverse_of_held():
    shard, keys = Shard(2, 4, 3), np.arange(40)
    assert (shard.position(keys) // 3 % 4 == 2).all()
    assert (shard.held(shard.position(keys)) == keys).all()


@pytest.mark.parametrize("shard", [(2, 2, 1), (0, 2, 0), (0,), 3])
def test_a_bad_shard_is_named(shard):
    with pytest.raises(ValueError, match="shard must be"):
        latent(shard=shard)


def test_only_a_latent_cache_has_shards():
    with pytest.raises(ValueError, match="shard is for latent"):
        small(shard=(0, 2))
