"""What is timed: a layer, a batch and an operation."""

import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ascend_attn.examples import softcap, window
from ascend_attn.layers import spans
from ascend_attn.layers.mask import MAX_CONTEXT, OPTIONS, Mask
from ascend_attn.layers.shard import Shard
from ascend_attn.samples import Layer
from ascend_attn_bench.workloads import batches
from ascend_attn_bench.workloads.batches import Batch
from ascend_attn_bench.workloads.models import model_layers
from ascend_attn_bench.workloads.shapes import Deployment, Shape

K = 1024
MAX_KEYS, MAX_TOKENS = 512 * K * K, K * K  # a batch's pages and slots are listed on the host


@dataclass(frozen=True)
class Workload:
    name: str  # family/lengths
    layer: Layer
    batch: Batch
    operation: str = "attend"  # or "write" or "plan"
    share_prefixes: bool = True
    baselines: tuple["Workload", ...] = ()  # what its target compares it with
    peers: bool = True
    point: tuple[str, int] | None = None  # the plot that it belongs to, and its place there

    @property
    def family(self) -> str:
        return self.name.partition("/")[0]

    @property
    def needs_fp8(self) -> bool:
        return self.layer.geometry.kv_dtype == torch.float8_e4m3fn

    @property
    def has_peers(self) -> bool:
        """None takes a user's functions, a shard, or a quantised latent cache."""
        g = self.layer.geometry
        special = self.layer.mods_module or g.mask.shard.ranks > 1 or (g.latent and g.quantized)
        return self.peers and not special

    def __str__(self) -> str:
        return self.name

    def variant(self, label: str, **changes: object) -> "Workload":
        """A baseline for this workload, which only our kernels run."""
        plain = {"name": f"{self.name}/{label}", "baselines": (), "peers": False}
        return replace(self, **plain | changes)  # type: ignore[arg-type]


def size(count: int) -> str:
    return f"{count // K}K" if count % K == 0 else str(count)


def standard(layer: Layer) -> Iterator[Workload]:
    """Every workload that a model would put to this kind of layer."""
    g = layer.geometry
    if g.paged:
        yield from _decode(layer)
        yield Workload("speculation/8x16K", layer, batches.speculation(8, 16 * K))
        yield Workload("speculation/64x2K", layer, batches.speculation(64, 2 * K))
        for requests, context in ((1, 4 * K), (18, 4 * K), (64, 2 * K), (512, 128)):
            name = f"speculation/{requests}x{size(context)}-q4"
            yield Workload(name, layer, batches.uniform(requests, context, 4))
    if not g.latent:
        for tokens in (512, K, 2 * K, 4 * K, 8 * K, 32 * K):
            point = ("Prefill: tokens", tokens)
            yield Workload(f"prefill/{size(tokens)}", layer, batches.prefill(tokens), point=point)
        yield Workload("prefill/4x1K", layer, batches.prefill(K, requests=4))
    if g.paged and not g.latent:
        yield Workload("chunked/512-of-32K", layer, batches.uniform(1, 32 * K, 512))
        yield Workload("chunked/2K-of-128K", layer, batches.uniform(1, 128 * K, 2 * K))
        yield _mixed("64x2K+2K", layer, batches.uniform(64, 2 * K), batches.prefill(2 * K))
        yield _mixed(
            "8x16K+512-of-8K", layer, batches.uniform(8, 16 * K), batches.uniform(1, 8 * K, 512)
        )
    if g.paged:
        yield Workload("write/256-requests", layer, batches.uniform(256, 128), "write")
        yield Workload("write/4K-prefill", layer, batches.prefill(4 * K), "write")
        yield from _sharing(layer)


def _decode(layer: Layer) -> Iterator[Workload]:
    # 21 is one more than a 910B3's cores, and 1 to 18 are common capture sizes.
    for requests in (1, 2, 4, 6, 12, 18, 21, 32, 64, 128, 256, 512):
        point = ("Decode at 2K of context: requests", requests)
        yield Workload(
            f"decode/{requests}x2K", layer, batches.uniform(requests, 2 * K), point=point
        )
    for context in (128, 512, 2 * K, 8 * K, 32 * K, 128 * K):
        point = ("Decode of 8 requests: context", context)
        yield Workload(f"decode/8x{size(context)}", layer, batches.uniform(8, context), point=point)
    yield Workload("decode/1x128K", layer, batches.uniform(1, 128 * K))
    yield Workload("decode/512x128", layer, batches.uniform(512, 128))
    yield Workload("decode/32-tail-32K", layer, batches.long_tailed(32, 32 * K))
    yield Workload("decode/256-tail-128K", layer, batches.long_tailed(256, 128 * K))


def _mixed(lengths: str, layer: Layer, decode: Batch, prefill: Batch) -> Workload:
    whole = Workload(f"mixed/{lengths}", layer, decode + prefill)
    parts = whole.variant("decode", batch=decode), whole.variant("prefill", batch=prefill)
    return replace(whole, baselines=parts)


def _sharing(layer: Layer) -> Iterator[Workload]:
    """Planning, shared prefixes and batch invariance, each beside the same batch without it."""
    plan = Workload("plan/256x2K", layer, batches.uniform(256, 2 * K), "plan")
    attend = plan.variant("attend", operation="attend")
    unshared = (each.variant("unshared", share_prefixes=False) for each in (plan, attend))
    yield replace(plan, baselines=(attend, *unshared))
    yield Workload("plan/4096x128", layer, batches.uniform(4096, 128), "plan")
    g = layer.geometry
    if g.batch_invariant:
        return
    if g.mask.causal and not g.mask.hides_early_keys:
        for requests, groups in ((4, 1), (16, 1), (64, 1), (256, 1), (64, 4)):
            name = f"prefix/{requests}x8K+256" + (f"-in-{groups}" if groups > 1 else "")
            point = ("Decode on one 8K prefix: requests", requests) if groups == 1 else None
            batch = batches.shared_prefix(requests, 8 * K, 256, groups)
            shared = Workload(name, layer, batch, point=point)
            yield replace(shared, baselines=(shared.variant("unshared", share_prefixes=False),))
    invariant = replace(layer, geometry=replace(g, batch_invariant=True))
    for lengths, batch in (
        ("1x32K", batches.uniform(1, 32 * K)),
        ("64x2K", batches.uniform(64, 2 * K)),
        ("prefill-4K", batches.prefill(4 * K)),
    ):
        workload = Workload(f"invariant/{lengths}", invariant, batch, peers=False)
        yield replace(workload, baselines=(workload.variant("default", layer=layer),))


def features() -> Iterator[Workload]:
    """A decode and a prefill for each option, most of them on a model that has it."""
    decode, prefill = batches.uniform(32, 16 * K), batches.prefill(4 * K)
    cached = {
        "window": model_layers("mistral-7b")[0],
        "local-chunks": Shape(32, 8, 128, mask=Mask.of(chunk=2 * K)).on_rank(Deployment()),
        "softcap": model_layers("gemma-2-9b")[1],
        "alibi": model_layers("bloom-7b", tp=4)[0],
        "sinks": model_layers("gpt-oss-20b")[1],
        "k192-v128": model_layers("mimo-v2-flash")[1],
        "head-120": Shape(32, 8, 120).on_rank(Deployment()),
        "large-pages": model_layers("qwen3-next-80b-a3b", page_size=K)[0],
        "int8": model_layers("qwen3-8b", kv_dtype=torch.int8)[0],
        "int8-channel": model_layers("qwen3-8b", kv_dtype=torch.int8, scales="channel")[0],
        "fp8": model_layers("qwen3-8b", kv_dtype=torch.float8_e4m3fn)[0],
    }
    shown = {name for layer in cached.values() for name in layer.geometry.mask.sizes()}
    for name in (name for name in OPTIONS if name not in shown):
        cached[name] = Shape(32, 8, 128, mask=Mask.of(True, **{name: 256})).on_rank(Deployment())
    for name, layer in cached.items():
        yield Workload(f"{name}/32x16K", layer, decode)
        yield Workload(f"{name}/prefill-4K", layer, prefill)
    yield Workload("window/prefill-16K", cached["window"], batches.prefill(16 * K))
    yield Workload("int8/write-4K", cached["int8"], prefill, "write")

    encoder = model_layers("bert-base")[0]
    two_sided = replace(encoder, geometry=replace(encoder.geometry, mask=Mask(False, (64, 64))))
    yield Workload("encoder/32x512", encoder, batches.prefill(512, requests=32))
    yield Workload("encoder/window-8K", two_sided, batches.prefill(8 * K))
    yield Workload("cross/32x1500", model_layers("whisper-large")[2], batches.uniform(32, 1500))

    latent, expanded = model_layers("deepseek-v3", tp=8)
    yield Workload("mla/32x16K", latent, decode)
    yield Workload("mla/mtp-32x16K", latent, batches.uniform(32, 16 * K, 2))
    yield Workload(
        "mla/128-heads-32x4K", model_layers("deepseek-v3")[0], batches.uniform(32, 4 * K)
    )
    yield Workload("mla/prefill-4K", expanded, prefill)
    for heads in (32, 128):
        latent = model_layers("deepseek-v3", tp=128 // heads)[0]
        yield Workload(f"mla/{heads}-heads-mtp-32x4K", latent, batches.uniform(32, 4 * K, 2))
    fp8 = model_layers("deepseek-v3", tp=8, kv_dtype=torch.float8_e4m3fn)[0]
    yield Workload("mla/fp8-32x16K", fp8, decode)
    yield from _shards()
    yield from _mods()


def _shards() -> Iterator[Workload]:
    """One of four shards of a latent cache, beside a whole cache of the same size."""
    whole = model_layers("deepseek-v3", tp=4)[0]
    shard = replace(whole, geometry=replace(whole.geometry, mask=Mask(shard=Shard(1, 4))))
    for name, queries in (("32x16K", 1), ("mtp-32x16K", 2)):
        workload = Workload(f"shard/{name}", shard, batches.uniform(32, 16 * K, queries))
        same = workload.variant("whole", layer=whole, batch=batches.uniform(32, 4 * K, queries))
        yield replace(workload, baselines=(same,))


def _mods() -> Iterator[Workload]:
    """Functions like a user's own, beside the built-in option where there is one."""
    plain, long = Shape(32, 8, 128), batches.prefill(16 * K)
    layer = plain.on_rank(Deployment())
    for module, built_in in (
        (window, replace(plain, mask=Mask.of(window=window.WINDOW.value))),
        (softcap, replace(plain, softcap=softcap.CAP.value)),
    ):
        for lengths, batch in (("32x16K", batches.uniform(32, 16 * K)), ("prefill-16K", long)):
            name = f"mods/{module.__name__.rpartition('.')[2]}-{lengths}"
            workload = Workload(name, layer.with_mods(module), batch)
            same = workload.variant("built-in", layer=built_in.on_rank(Deployment()))
            yield replace(workload, baselines=(same,))
    images = layer.with_mods(spans)
    yield Workload("images/32x16K", images, batches.uniform(32, 16 * K))
    yield Workload("images/prefill-4K", images, batches.prefill(4 * K))


def sharded() -> Iterator[Workload]:
    """One rank of a large model, which has a single KV head, with and without speculation."""
    for heads in (16, 8, 7, 4):
        layer = Shape(heads, 1, 128).on_rank(Deployment())
        for lengths, batch in (
            ("64x8K", batches.uniform(64, 8 * K)),
            ("64x8K-q4", batches.uniform(64, 8 * K, 4)),
            ("6x4K-q4", batches.uniform(6, 4 * K, 4)),
            ("prefill-4K", batches.prefill(4 * K)),
        ):
            yield Workload(f"sharded/{heads}-heads-{lengths}", layer, batch)


def custom(layer: Layer, requests: int, context: int, queries: int) -> Workload:
    if context > MAX_CONTEXT or requests * context > MAX_KEYS or requests * queries > MAX_TOKENS:
        raise ValueError(
            f"{requests} requests with {queries} of {context} tokens new is too large: the limits "
            f"are a context of at most {MAX_CONTEXT}, and {MAX_KEYS} tokens in the batch, "
            f"{MAX_TOKENS} of them new"
        )
    name = f"custom/{requests}x{size(context)}" + (f"-q{size(queries)}" if queries > 1 else "")
    point = (f"{size(queries)} of {size(context)} tokens new: requests", requests)
    return Workload(name, layer, batches.uniform(requests, context, queries), point=point)


def matches(name: str, patterns: Sequence[str]) -> bool:
    """A pattern is a name, a family or a glob, in any letter case. No pattern selects all."""
    names = name.lower(), name.lower().partition("/")[0]
    return not patterns or any(fnmatch.filter(names, each.strip().lower()) for each in patterns)


def with_baselines(workloads: Iterable[Workload]) -> list[Workload]:
    return [each for workload in workloads for each in (workload, *workload.baselines)]


def for_tuning(layer: Layer) -> list[Workload]:
    """A few workloads that, between them, use every tile."""
    names = (
        "decode/4x2K",
        "decode/64x2K",
        "decode/8x32K",
        "speculation/64x2K",
        "prefill/1K",
        "prefill/4K",
        "chunked/512-of-32K",
        "prefix/16x8K+256",
    )
    return [workload for workload in standard(layer) if workload.name in names]
