"""The attention operations. `docs/library.md` describes their arguments.

`**mask` stands for the other fields of `layers.mask.Mask`, such as `window_size`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ascend_attn.arguments import check_number, check_rank
from ascend_attn.device.attend.call import Scoring
from ascend_attn.device.attend.kernel import attend_kernel
from ascend_attn.device.join import join_kernel
from ascend_attn.launch import Launch, launch, submit
from ascend_attn.layers.geometry import Geometry
from ascend_attn.layers.shard import WHOLE
from ascend_attn.mods import NO_MODS, Mods, on_chip
from ascend_attn.ops import calls, operands
from ascend_attn.ops.gradients import tie_results
from ascend_attn.ops.operands import Result, Scale
from ascend_attn.planning.plan import Plan
from ascend_attn.tracing.operators import PLAN, attention_results, operator

# Kernel arguments of the absent rotary tensors. The launcher rejects None for an `int` parameter.
_NO_Q_ROPE, _NO_K_ROPE = (None, 0, 0), (None, None)


@operator(PLAN)
def plan_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    block_table: torch.Tensor,
    causal: bool = True,
    batch_invariant: bool = False,
    share_prefixes: bool | None = None,
    mod_tensors: Sequence[torch.Tensor] = (),
    plan: Plan | None = None,
    **mask: Any,
) -> Plan:
    """Plan a step of `paged_attention` for all layers like this one, or refresh `plan` in place."""
    geometry = calls.paged_geometry(q, k_cache, v_cache, calls.mask(causal, mask), batch_invariant)
    if plan is None:
        plan = _new_plan(geometry, q, seqused_k, share_prefixes is None or share_prefixes)
    calls.check_planned(plan.geometry, geometry)
    batch = cu_seqlens_q, seqused_k, block_table, q.shape[0]
    plan.refresh(*batch, share_prefixes=share_prefixes, mod_tensors=mod_tensors)
    return plan


@operator(attention_results("q", "v_cache"))
def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    block_table: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = True,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    mod_tensors: Sequence[torch.Tensor] = (),
    k_descale: Scale = None,
    v_descale: Scale = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    return_softmax_lse: bool = False,
    plan: Plan | None = None,
    **mask: Any,
) -> Result:
    """Attend over a paged cache, for any mix of decode, speculation and prefill."""
    geometry = calls.paged_geometry(q, k_cache, v_cache, calls.mask(causal, mask), batch_invariant)
    mods = Mods(score_mod, mask_mod, geometry.mask.key_bounds)
    changes = softmax_scale, softcap, alibi_slopes, sinks, mods, mod_tensors
    scoring = operands.scoring(q, _requests(geometry, seqused_k), *changes)
    k, v = operands.cache("k", k_cache, k_descale), operands.cache("v", v_cache, v_descale)
    queries, keys = operands.rows(q) + _NO_Q_ROPE, k + v + _NO_K_ROPE
    outputs = operands.outputs(out, q, geometry.v_head_dim, return_softmax_lse)
    batch = {"cu_seqlens_q": cu_seqlens_q, "seqused_k": seqused_k, "block_table": block_table}
    plan = _plan_for(plan, geometry, q, batch, mod_tensors)
    tie_results(
        outputs, q, k_cache, v_cache, alibi_slopes, sinks, k_descale, v_descale, *mod_tensors
    )
    return _attend(plan, queries, keys, block_table, scoring, mods, *outputs)


@operator(attention_results("q_nope", "q_nope"))
def mla_attention(
    q_nope: torch.Tensor,
    q_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    pe_cache: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    block_table: torch.Tensor,
    softmax_scale: float,
    causal: bool = True,
    shard: tuple[int, ...] = WHOLE,
    kv_descale: Scale = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    return_softmax_lse: bool = False,
    plan: Plan | None = None,
) -> Result:
    """Attend with absorbed queries over a latent cache, which serves as both keys and values."""
    geometry = calls.latent_geometry(
        q_nope, q_pe, kv_cache, pe_cache, calls.mask(causal, {"shard": shard}), batch_invariant
    )
    scoring = Scoring(check_number("softmax_scale", softmax_scale))
    latent, rope = operands.cache("kv", kv_cache, kv_descale), operands.cache("k", pe_cache, None)
    values = None, None, latent[2]
    queries, keys = operands.rows(q_nope) + operands.rows(q_pe), latent + values + rope[:2]
    outputs = operands.outputs(out, q_nope, geometry.v_head_dim, return_softmax_lse)
    batch = {"cu_seqlens_q": cu_seqlens_q, "seqused_k": seqused_k, "block_table": block_table}
    plan = _plan_for(plan, geometry, q_nope, batch, ())
    tie_results(outputs, q_nope, q_pe, kv_cache, pe_cache, kv_descale)
    return _attend(plan, queries, keys, block_table, scoring, NO_MODS, *outputs)


@operator(attention_results("q", "v"))
def varlen_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    mod_tensors: Sequence[torch.Tensor] = (),
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    return_softmax_lse: bool = False,
    plan: Plan | None = None,
    **mask: Any,
) -> Result:
    """Attend over keys and values [tokens, kv_heads, dim] that lie one sequence after another."""
    geometry = calls.varlen_geometry(q, k, v, calls.mask(causal, mask), batch_invariant)
    mods = Mods(score_mod, mask_mod, geometry.mask.key_bounds)
    changes = softmax_scale, softcap, alibi_slopes, sinks, mods, mod_tensors
    scoring = operands.scoring(q, _requests(geometry, cu_seqlens_k), *changes)
    outputs = operands.outputs(out, q, geometry.v_head_dim, return_softmax_lse)
    batch = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    plan = _plan_for(plan, geometry, q, batch, mod_tensors)
    tie_results(outputs, q, k, v, alibi_slopes, sinks, *mod_tensors)
    queries = operands.rows(q) + _NO_Q_ROPE
    keys = operands.unpaged(k) + operands.unpaged(v) + _NO_K_ROPE
    return _attend(plan, queries, keys, None, scoring, mods, *outputs)


def _plan_for(
    plan: Plan | None,
    geometry: Geometry,
    q: torch.Tensor,
    batch: dict[str, torch.Tensor],
    mod_tensors: Sequence[torch.Tensor],
) -> Plan:
    """A new plan for this call, or the caller's if it was refreshed for this very call."""
    if plan is None:
        offsets, lengths, *_ = batch.values()
        plan = _new_plan(geometry, q, lengths)
        plan.refresh(offsets, lengths, batch.get("block_table"), len(q), mod_tensors=mod_tensors)
        return plan
    calls.check_planned(plan.geometry, geometry)
    if plan.batch is None:
        raise ValueError("the plan is empty: refresh it first")
    if plan.device != q.device and not q.is_meta:
        raise ValueError(f"the plan is on {plan.device}, but q is on {q.device}")
    plan.batch.check(q, mod_tensors, **batch)
    return plan


def _attend(
    plan: Plan,
    queries: tuple[Any, ...],
    keys: tuple[Any, ...],
    table: torch.Tensor | None,
    scoring: Scoring,
    mods: Mods,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> Result:
    if tokens := out.shape[0]:
        output = (*operands.rows(out), lse, tokens)
        pages = (table, 0 if table is None else table.stride(0), keys[0].shape[0] - 1)
        work = (plan.buffers, plan.capacity)
        const = plan.constants_for(scoring, mods)
        if scoring.tensors and const.pipelined:
            scoring = scoring._replace(tensors=on_chip(scoring.tensors))
        attend = (*queries, *output, *keys, *pages, scoring, *work, plan.ring, plan.diagonal, const)
        main = Launch(attend_kernel, (plan.chip.cores,), attend, plan.options)
        if any(mods) and const.pipelined and main.launcher_bytes():
            raise ValueError(
                "the compiler would pass a value of these functions between a core's units with no "
                "flag, which gives wrong results: set ASCEND_ATTN_SCHEDULE=automatic"
            )
        submit(main)
        launch(join_kernel, plan.chip.vector_cores, *output, *work, plan.constants)
    return operands.result(out, lse)


def _requests(geometry: Geometry, lengths: torch.Tensor) -> int:
    check_rank("seqused_k" if geometry.paged else "cu_seqlens_k", lengths, ("rows",))
    return max(lengths.shape[0] - (not geometry.paged), 0)


def _new_plan(
    geometry: Geometry, q: torch.Tensor, lengths: torch.Tensor, share_prefixes: bool = True
) -> Plan:
    return Plan(
        geometry,
        max_rows=_requests(geometry, lengths),
        max_tokens=q.shape[0],
        device=lengths.device if q.is_meta else q.device,
        share_prefixes=share_prefixes,
    )
