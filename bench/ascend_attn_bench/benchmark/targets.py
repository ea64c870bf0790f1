"""The project's speed targets, each with the workloads that it applies to."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ascend_attn_bench.benchmark.results import OURS, Row, Verdict
from ascend_attn_bench.workloads.catalog import K, Workload
from ascend_attn_bench.workloads.work import work_of

LAYERS = 28  # in the step that planning is weighed against
LONGEST_DRAFT = 8  # a batch with no longer query counts as decode or speculation


class Target(NamedTuple):
    title: str
    bound: float
    at_most: bool = False

    def __str__(self) -> str:
        return f"{self.title} {'<=' if self.at_most else '>='} {self.bound:g}"

    def verdict(self, row: Row, value: float) -> Verdict:
        margin = self.bound / value if self.at_most else value / self.bound
        return Verdict(str(self), row.workload, row.device, row.shape, value, margin, margin >= 1)


UNIFIED = Target("Speed over vLLM's unified kernel", 2)
OTHER_PEERS = Target("Speed over any other peer", 1)
BANDWIDTH = Target("Decode from 64 MB: share of bandwidth", 0.88)
BUCKET = Target("Up to 18 requests of up to 4K: µs above the bandwidth's floor", 10, at_most=True)
CUBE = Target("Causal prefill from 4K: share of cube peak", 0.55)
MLA = Target("MLA decode from 64 MB: share of bandwidth, where that binds", 0.7)
MLA_CUBE = Target("MLA decode from 64 MB: share of cube peak, where that binds", 0.5)
MIXED = Target("Mixed batch: time over its parts", 1.05, at_most=True)
ROW_WRITES = Target("Cache write, scattered: rows per DMA", 1)
RUN_WRITES = Target("Cache write, neighbours: rows per DMA", 2)
PLANNING = Target(f"Planning: time over {LAYERS} layers", 0.02, at_most=True)
KV_READ = Target("Decode: KV read over pages needed", 1.05, at_most=True)
BALANCE = Target("Decode: busiest core over an even share", 1.15, at_most=True)
PREFIX_SPEED = Target("64 requests on one prefix: speed over unshared", 4)
PREFIX_READ = Target("16 requests on one prefix: KV read over distinct pages", 1.3, at_most=True)
NO_SHARING = Target("Nothing shared: step over one that does not look", 1.02, at_most=True)
SHARD = Target("A shard: time over a whole cache of its size", 1.02, at_most=True)
MODS = Target("A user's function: time over the built-in option", 1.15, at_most=True)
REPLAYED_STEP = Target("A replayed step: host time over stock's", 0.1, at_most=True)
EAGER_LAYER = Target("An eager layer: host time over stock's", 1.5, at_most=True)

Figures = Iterator[tuple[Target, float]]


def verdicts(workload: Workload, rows: Mapping[Workload, Sequence[Row]]) -> Iterator[Verdict]:
    """Measured rows are judged under graph replay. Without all of our times, nothing is."""
    ours, *baselines = (_by_name(rows[each]).get(OURS) for each in (workload, *workload.baselines))
    if ours is None or None in baselines:
        return
    figures = (
        *_against_peers(ours, _by_name(rows[workload])),
        *_against_baselines(workload, ours, [row.time_us for row in baselines if row]),
        *_against_ceilings(workload, ours),
        *_counted(workload, ours.counted),
    )
    for target, value in figures:
        yield target.verdict(ours, value)


def host_verdicts(rows: Sequence[Row]) -> Iterator[Verdict]:
    stock = {row.workload: row.time_us for row in rows if row.implementation != OURS}
    for row in rows:
        if row.implementation == OURS:
            target = EAGER_LAYER if "eager" in row.workload else REPLAYED_STEP
            yield target.verdict(row, row.time_us / stock[row.workload])


def _by_name(rows: Sequence[Row]) -> dict[str, Row]:
    return {row.implementation: row for row in rows if row.mode != "eager"}


def _against_peers(ours: Row, rows: Mapping[str, Row]) -> Figures:
    speed = {name: row.time_us / ours.time_us for name, row in rows.items() if name != OURS}
    if "vllm-unified" in speed:
        yield UNIFIED, speed.pop("vllm-unified")
    if speed:
        yield OTHER_PEERS, min(speed.values())


def _against_baselines(workload: Workload, ours: Row, baselines: list[float]) -> Figures:
    batch = workload.batch
    if workload.family == "mixed":
        yield MIXED, ours.time_us / sum(baselines)
    elif workload.family in ("shard", "mods") and baselines:
        yield SHARD if workload.family == "shard" else MODS, ours.time_us / baselines[0]
    elif workload.family == "plan" and baselines:
        attend, plain_plan, plain_attend = baselines
        yield PLANNING, ours.time_us / (LAYERS * attend)
        yield NO_SHARING, (ours.time_us + LAYERS * attend) / (plain_plan + LAYERS * plain_attend)
    elif workload.family == "prefix" and (batch.rows, batch.groups) == (64, 1):
        yield PREFIX_SPEED, baselines[0] / ours.time_us


def _against_ceilings(workload: Workload, ours: Row) -> Figures:
    g, queries, keys = workload.layer.geometry, workload.batch.q_lens, workload.batch.kv_lens
    bandwidth, cube = ours.bandwidth_share or 0, ours.compute_share or 0
    if _is_plain_decode(workload) and work_of(workload).kv_bytes >= 64e6:
        latent = (MLA, bandwidth) if bandwidth >= cube else (MLA_CUBE, cube)
        yield latent if g.latent else (BANDWIDTH, bandwidth)
    if _is_plain_decode(workload) and len(keys) <= 18 and max(keys) <= 4 * K and bandwidth < 1:
        yield BUCKET, ours.time_us * (1 - bandwidth)
    if g.mask.causal and ours.compute_share and queries == keys and min(queries) >= 4 * K:
        yield CUBE, ours.compute_share


def _counted(workload: Workload, counted: Mapping[str, float]) -> Figures:
    if not counted:
        return
    work, batch = work_of(workload), workload.batch
    if workload.operation == "write":
        rows = 4 * batch.tokens  # a token's K and its V, each loaded and stored
        yield ROW_WRITES if batch.tokens == batch.rows else RUN_WRITES, rows / counted["dmas"]
    elif _is_plain_decode(workload) and work.pages >= 300:
        yield KV_READ, counted["kv_bytes_read"] / work.page_bytes
        yield BALANCE, counted["busiest_core"]
    elif workload.family == "prefix" and batch.rows == 16:
        yield PREFIX_READ, counted["kv_bytes_read"] / work.page_bytes


def _is_plain_decode(workload: Workload) -> bool:
    """Decode or speculation, with no prefix to share and with the freedom to split requests."""
    batch = workload.batch
    plain = not batch.prefix and not workload.layer.geometry.batch_invariant
    return workload.operation == "attend" and plain and max(batch.q_lens) <= LONGEST_DRAFT
