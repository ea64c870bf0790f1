"""Check a result before it is timed, at a cost that does not grow with the batch."""

from typing import Any

import torch

from ascend_attn import reference
from ascend_attn.samples.tensors import int32, moved
from ascend_attn_bench.workloads.inputs import Inputs

# The error allowed in one head's output, as a share of its length. Over a long context every
# element is tiny, so that an absolute tolerance would pass even zeros.
TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 4e-3}
LATER_QUERIES = 256


class WrongResult(RuntimeError):
    pass


def spoil(operation: str, inputs: Inputs, result: Any) -> None:
    """Overwrite an earlier result, so that the next run has to produce its own."""
    if operation == "write":
        inputs.k.zero_(), inputs.v.zero_()
    elif operation == "attend":
        result.fill_(torch.nan)


def verify(operation: str, inputs: Inputs, result: Any) -> None:
    if operation == "write":
        _verify_write(inputs)
    else:
        _verify_output(inputs, inputs.attend(result) if operation == "plan" else result)


def _verify_output(inputs: Inputs, out: torch.Tensor) -> None:
    if not out.isfinite().all():
        raise WrongResult("the output holds NaN or infinity")
    g, batch = inputs.geometry, inputs.batch
    longest = batch.kv_lens.index(max(batch.kv_lens))
    for row in sorted({0, longest, batch.rows - 1}):
        queries, keys = batch.requests[row]
        for behind in sorted({0, queries // 2, queries - 1}):
            # Cut the request after the last key that this query sees, if that comes soon.
            position, token = keys - 1 - behind, sum(batch.q_lens[: row + 1]) - 1 - behind
            later = int(g.mask.bounds(position, keys)[1]) - position
            if later > LATER_QUERIES:
                continue
            expected = _reference(inputs, row, token, 1 + later, position + 1 + later)[0].double()
            error = (out[token].cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)
            if not error.max() <= TOLERANCE[g.dtype]:
                raise WrongResult(
                    f"token {token}, head {int(error.argmax())}, of request {row} "
                    f"is {error.max():.1%} away from the reference"
                )


def _reference(inputs: Inputs, row: int, token: int, queries: int, keys: int) -> torch.Tensor:
    """On the CPU, with the request's first `keys` keys as a single page."""
    *qs, k, v = inputs.tensors
    tensors = [q[token : token + queries].cpu() for q in qs]
    tensors += [_keys_of(inputs, cache, row)[None, :keys] for cache in (k, v)]
    empty = [0] * row  # so that it keeps its number
    indices: dict[str, Any] = {"cu_seqlens_q": [0, *empty, queries], "seqused_k": [*empty, keys]}
    indices["block_table"] = [[0]] * (row + 1)
    options = _on_cpu(inputs.arguments | {name: int32(each) for name, each in indices.items()})
    options.pop("cu_seqlens_k", None)
    attend = reference.mla_attention if inputs.geometry.latent else reference.paged_attention
    return attend(*tensors, **options)


def _keys_of(inputs: Inputs, cache: torch.Tensor, row: int) -> torch.Tensor:
    if size := inputs.geometry.page_size:
        pages = inputs.arguments["block_table"][row, : -(-inputs.batch.kv_lens[row] // size)]
        return _select(cache, pages).flatten(0, 1)
    start = sum(inputs.batch.kv_lens[:row])
    return cache[start : start + inputs.batch.kv_lens[row]].cpu()


def _verify_write(inputs: Inputs) -> None:
    call = inputs.written
    written = [_select(cache.flatten(0, 1), call.slots) for cache in (call.k_cache, call.v_cache)]
    expected = [torch.zeros_like(rows)[None] for rows in written]
    new = call.key.cpu(), call.value.cpu()
    slots = torch.arange(inputs.batch.tokens)
    reference.reshape_and_cache(*new, expected[0], expected[1], slots, **_on_cpu(inputs.descales))
    for name, got, want in zip("KV", written, expected, strict=True):
        # A device may round a quotient that lies near a half the other way, but only rarely.
        wrong = (got.float() != want[0].float()).float().mean()
        if wrong > (1e-3 if inputs.geometry.quantized else 0):
            raise WrongResult(f"{wrong:.2%} of the values written to the {name} cache are wrong")


def _select(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Rows of a tensor, on the CPU. They move as bytes, since not every device indexes FP8."""
    return tensor.view(torch.int8).index_select(0, indices).cpu().view(tensor.dtype)


def _on_cpu(options: dict[str, Any]) -> dict[str, Any]:
    return {name: moved(each, "cpu") for name, each in options.items()}
