"""The scores [rows, keys] of one step: their product, the changes to them, and their mask."""

import triton
import triton.language as tl

from ascend_attn.device.attend.call import Call, Scoring
from ascend_attn.device.attend.keys import KeyTile
from ascend_attn.device.attend.queries import Queries, RowFacts

# The quick form of tanh is off by about 1e-7 of the softcap, which shows above this one.
WIDE_SOFTCAP = 64.0


@triton.jit
def key_offsets(call: Call, const: tl.constexpr) -> tl.tensor:
    """0, 1, 2... for the keys of a tile.

    Loaded, not computed: the compiler would share one arange between all tile shapes, and then
    fail to split their rows between the two vector units.
    """
    return tl.load(call.plan.ramp + tl.arange(0, const.keys))


@triton.jit
def multiply(
    queries: Queries, k: tl.tensor, k_rope: tl.tensor, const: tl.constexpr, onto: tl.tensor = None
) -> tl.tensor:
    scores = tl.dot(queries.q, tl.trans(k), onto, input_precision="ieee")
    if const.rope_dim > 0:
        scores = tl.dot(queries.rope, tl.trans(k_rope), scores, input_precision="ieee")
    return scores


@triton.jit
def change_scores(
    scores: tl.tensor,
    scale: tl.tensor,
    scoring: Scoring,
    rows: RowFacts,
    at: KeyTile,
    offsets: tl.tensor,
    const: tl.constexpr,
) -> tl.tensor:
    """The scale, the softcap, ALiBi and the user's own. Key j stands at `at.start + offsets[j]`."""
    alibi: tl.constexpr = scoring.alibi_slopes is not None or scoring.request_slopes is not None
    if scoring.softcap is not None:
        scores = _capped(scores, scale, scoring)
    if alibi:  # ahead of the scale, since it need not wait for the cube
        distance = (rows.position - at.start)[:, None] - offsets[None, :]
        penalty = rows.slopes[:, None] * (distance if const.mask.causal else tl.abs(distance))
    if scoring.softcap is None:
        scores *= scale
    if alibi:
        scores -= penalty
    if const.mods.score_mod is not None:
        key = at.start + offsets.to(tl.int32)[None, :]
        scores = const.mods.score_mod(
            scores, rows.request, rows.head, rows.query, key, scoring.tensors
        )
    return scores


@triton.jit
def mask_scores(
    scores: tl.tensor,
    scoring: Scoring,
    rows: RowFacts,
    at: KeyTile,
    offsets: tl.tensor,
    tile: tl.constexpr,
    const: tl.constexpr,
) -> tl.tensor:
    # In the pipelined schedule, float16 takes half the room and is exact for a round's 2,048 keys.
    near = offsets.to(tl.float16) if const.pipelined else offsets
    last = rows.last_key - at.start
    if tile.visits > 1:  # rows of the other KV heads sit this step out
        last = tl.where(rows.kv_head == tl.cast(at.kv_head, tl.float32), last, -1.0)
    scores = tl.where(near[None, :] <= last.to(near.dtype)[:, None], scores, float("-inf"))
    if const.masks_early_keys:
        first = rows.first_key - at.start
        scores = tl.where(near[None, :] >= first.to(near.dtype)[:, None], scores, float("-inf"))
    if const.mods.mask_mod is not None:
        key = at.start + offsets.to(tl.int32)[None, :]
        seen = const.mods.mask_mod(rows.request, rows.head, rows.query, key, scoring.tensors)
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit
def _capped(scores: tl.tensor, scale: tl.tensor, scoring: Scoring) -> tl.tensor:
    # This form of tanh saturates where a ratio of exponentials would be inf / inf.
    growth = tl.exp(scores * (scale * (2.0 / scoring.softcap)))
    capped = -2.0 * scoring.softcap / (growth + 1.0) + scoring.softcap
    if scoring.inverse_softcap is not None:
        # Near zero its two terms cancel. There, four terms of the series are exact in float32.
        scores *= scale
        square = scores * scoring.inverse_softcap
        square *= square
        ratio = ((square * (-17.0 / 315.0) + 2.0 / 15.0) * square - 1.0 / 3.0) * square + 1.0
        capped = tl.where(square < 0.0625, scores * ratio, capped)
    return capped
