"""In PyTorch, the CANN operators that the tested models use outside attention."""

import torch
import torch_npu
from vllm.distributed import get_dcp_group
from vllm_ascend.ops.triton.dcp import dcp_a2a

from ascend_attn import reference

HALVES = (torch.float16, torch.bfloat16)


def supply(operator):
    setattr(torch_npu, operator.__name__, operator)
    return operator


@supply
def _npu_matmul_add_fp32(x, weight, out):
    out.addmm_(x.float().T, weight.float())


@supply
def npu_format_cast(tensor, layout):
    return tensor


@supply
def npu_dynamic_quant(x, dst_type):
    scale = x.float().abs().amax(-1).clamp(min=1e-30) / (127 if dst_type == torch.int8 else 448)
    return reference.quantize(x / scale[..., None], None, dst_type), scale


@supply
def npu_quant_matmul(x, weight, scale, pertoken_scale, bias, output_dtype):
    assert bias is None
    return (x.float() @ weight.float() * scale * pertoken_scale[:, None]).to(output_dtype)


@supply
def npu_transpose_batchmatmul(x, weight, perm_y, perm_x1=(0, 1, 2)):
    return torch.bmm(x.permute(perm_x1), weight).permute(perm_y)


@supply
def npu_interleave_rope(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.cat((even, odd), -1) * cos + torch.cat((-odd, even), -1) * sin


@supply
def npu_kv_rmsnorm_rope_cache(
    kv, weight, cos, sin, slots, rope_cache, cache, *, epsilon, c_kv_scale=None, **_
):
    rank, page_size = len(weight), cache.shape[1]
    latent = torch.rms_norm(kv[..., :rank], (rank,), weight, epsilon)
    rope = npu_interleave_rope(kv[..., rank:], cos, sin)
    slots = slots.clamp(min=0)  # padding lands on page 0, which no request owns
    cache[slots // page_size, slots % page_size] = (
        latent[:, 0] * (1 if c_kv_scale is None else c_kv_scale)
    ).to(cache.dtype)
    rope_cache[slots // page_size, slots % page_size] = rope[:, 0]
    return rope_cache, cache, rope, latent


@supply
def npu_gather_pa_kv_cache(key_cache, value_cache, block_table, lengths, seq_offset, key, value):
    rows = list(zip(block_table.long(), seq_offset, lengths, strict=True))
    for cache, out in (key_cache, key), (value_cache, value):
        out.copy_(torch.cat([cache[pages].flatten(0, 1)[at : at + n] for pages, at, n in rows]))


def fused_attention(
    query, key, value, *, input_layout, sparse_mode, atten_mask, dtypes=HALVES, **given
):
    """`npu_fused_infer_attention_score` in the TND layout, by its documentation. Not supplied."""
    assert input_layout == "TND" and query.dtype in dtypes
    assert given["num_heads"] == query.shape[1]
    if sparse_mode:
        assert torch.equal(atten_mask, torch.ones(2048, 2048).triu(1).to(torch.int8))
    ends, lengths = given["actual_seq_lengths"], given["actual_seq_lengths_kv"]
    assert type(ends) is type(lengths) is list and ends[-1] == len(query)
    kv_heads, table = given["num_key_value_heads"], given.get("block_table")
    if "query_rope" in given:
        query = torch.cat((query, given["query_rope"]), -1)
        key = torch.cat((key, given["key_rope"]), -1)

    def of_row(cache, row):
        if table is None:  # the lengths are then running sums
            return cache[[0, *lengths][row] : lengths[row]]
        pages = cache.transpose(1, 2) if cache.dim() == 4 else cache.unflatten(2, (kv_heads, -1))
        assert pages.shape[1:3] == (given["block_size"], kv_heads) and len(table) == len(ends)
        return pages[table[row].long()].flatten(0, 1)[: lengths[row]]

    outputs, sums = [], []
    for row, q in enumerate(query.float().tensor_split(ends[:-1])):
        group = q.shape[1] // kv_heads
        k, v = (of_row(each, row).float().repeat_interleave(group, 1) for each in (key, value))
        scores = torch.einsum("qhd,khd->hqk", q, k) * given["scale"]
        behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        if sparse_mode == 3:
            scores[:, behind < 0] = -torch.inf
        if sparse_mode == 4:
            scores[
                :, (behind < -given["next_tokens"]) | (behind > given["pre_tokens"])
            ] = -torch.inf
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
        sums.append(scores.logsumexp(-1).T[..., None])
    return torch.cat(outputs).to(query.dtype), torch.cat(sums)


@supply
def npu_attention_update(sums, outputs, update_type):
    weights = torch.stack(sums).softmax(0)[..., None]
    return (weights * torch.stack(outputs)).sum(0), torch.stack(sums).logsumexp(0)


def merge_shards(output, lse, ranks, scatter_dim, *, scatter_group, pcp_group, **options):
    """In place of vllm-ascend's `dcp_a2a_fused_combine`, whose kernels insist on an NPU."""
    assert lse.shape == (*output.shape[:2], 1) and lse.dtype == torch.float32
    assert scatter_dim == 1 and pcp_group is None and not any(options.values())
    parts = get_dcp_group().all_gather(torch.cat((output.float(), lse), -1)[None], 0)
    own = parts.chunk(ranks, 2)[get_dcp_group().rank_in_group]
    weights = own[..., -1:].softmax(0).nan_to_num()  # a padding token has no key on any rank
    return (weights * own[..., :-1]).sum(0).to(output.dtype)


dcp_a2a.dcp_a2a_fused_combine = merge_shards


def _by_adapter(x, weights, adapters, lengths=None):
    """Each token's product with its adapter's weights, or zero for -1. Runs of tokens may share."""
    if lengths is not None:
        run = (torch.arange(len(x))[:, None] >= lengths.cumsum(0)).sum(1)
        adapters = adapters[run.clamp(max=len(adapters) - 1)]
    own = weights.flatten(1, -2)[adapters[: len(x)]].float()
    return torch.einsum("ti,toi->to", x.float(), own) * (adapters[: len(x), None] >= 0)


def lora_shrink(x, weights, *arguments):
    *adapters, out, scale = arguments
    out.copy_(scale * _by_adapter(x, weights, *adapters))


def lora_expand(x, weights, *arguments):
    *adapters, out, first, width = arguments
    out[:, first : first + width] += _by_adapter(x, weights, *adapters)


torch.ops._C_ascend.bgmv_shrink = torch.ops._C_ascend.sgmv_shrink = lora_shrink
torch.ops._C_ascend.bgmv_expand = torch.ops._C_ascend.sgmv_expand = lora_expand
