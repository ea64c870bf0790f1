"""The arguments of an attention call, as the stages take them."""

from typing import Any, NamedTuple

from ascend_attn.device.plan.records import Buffers
from ascend_attn.device.tensors import Cache, Output, Rows


class Scoring(NamedTuple):
    """Options that are None are not compiled."""

    scale: Any
    softcap: Any = None
    inverse_softcap: Any = None  # given for a wide softcap alone
    alibi_slopes: Any = None  # for each head
    request_slopes: Any = None  # or for each request and head
    sinks: Any = None
    tensors: Any = None  # Tables for the user's functions


class Keys(NamedTuple):
    k: Cache
    v: Cache  # with no pointer in MLA, where k holds the values too
    k_rope: Cache  # with a pointer in MLA alone
    table: Any  # None where keys are not paged
    table_stride: Any
    last_page: Any  # or the last key, where they are not paged


class Call(NamedTuple):
    q: Rows
    q_rope: Rows
    keys: Keys
    output: Output
    scoring: Scoring
    plan: Buffers
    ring: Any  # a Ring in the pipelined schedule
    diagonal: Any  # a Diagonal, if its cube can mask
