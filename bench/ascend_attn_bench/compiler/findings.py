"""The ways in which a kernel can compile and still be bad, and how each one shows."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ascend_attn_bench.compiler.program import (
    DYNAMIC,
    Op,
    entries,
    is_scalar_copy,
    memref,
    workspace_bytes,
)

OVERFLOW = "overflow"
RETRY = "less buffering"
ELEMENTWISE = "element by element"
SCALAR_COPY = "scalar copy"
IDLE_UNIT = "idle vector unit"
NO_OVERLAP = "no overlap"
UNGUARDED = "unguarded hand-over"

# A strided DMA takes one burst per element. That is the only way to move a column of per-row
# values, such as a log-sum-exp, so it counts as a fault only for something larger.
LARGEST_COLUMN = 512

_LOOPS = ("scf.for", "scf.while")
_DMAS = ("hivm.hir.load", "hivm.hir.store")
_GATHERS = re.compile(r"hivm\.hir\.(indirect_|gather_load|scatter_store|stride_)")
_STRIDED = re.compile(r"strided<\[(?:.*, )?(?!1\])[^,]*\]")


class Finding(NamedTuple):
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


def overflows(log: str, planned: int, capacity: int) -> tuple[Finding, ...]:
    """Those that the log reports, or else that of a unified buffer planned past its capacity."""
    pattern = r"(\w+) overflow, requires (\d+) bits while (\d+) bits available"
    found = {(name, int(a) // 8, int(b) // 8) for name, a, b in re.findall(pattern, log)}
    if not found and planned > capacity:
        found = {("ub", planned, capacity)}
    return tuple(
        Finding(OVERFLOW, f"{name} needs {a:,} bytes of {b:,}") for name, a, b in sorted(found)
    )


def degradations(module: Op, log: str, retried: bool, by_hand: bool) -> Iterator[Finding]:
    """`by_hand` says that the kernel sets all flags between its cube and vector units itself."""
    if by_hand and workspace_bytes(module):
        yield Finding(
            UNGUARDED, "the compiler passes a tile between units, and sets no flag for it"
        )
    if retried:
        yield Finding(RETRY, "the first attempt failed, so the compiler turned optimisations off")
    cores = entries(module)
    for detail in sorted({d for core in cores.values() for d in _single_elements(core)}):
        yield Finding(ELEMENTWISE, detail)
    copies = [op for core in cores.values() for op in core.walk() if is_scalar_copy(op)]
    for detail in sorted({_describe_copy(op) for op in copies}):
        yield Finding(SCALAR_COPY, detail)
    if "AIC" in cores and "AIV" in cores:
        if "[hivm-bind-sub-block] revert" in log or not _shares_work(cores["AIV"]):
            yield Finding(IDLE_UNIT, "the vector work is not split between a core's two units")
        if serial := sum(not _staged(loop) for loop in _handover_loops(cores["AIC"])):
            yield Finding(NO_OVERLAP, f"cube and vector take turns in {serial} loop(s)")


def _describe_copy(copy: Op) -> str:
    source = copy.memrefs()[0]
    shape = "x".join("?" if size == DYNAMIC else str(size) for size in source.shape)
    return f"the scalar unit copies {shape} of {source.element} to align them for a store"


def _single_elements(core: Op) -> Iterator[str]:
    for op in core.walk():
        if op.name == "scf.for" and _scalar_loop(op):
            types = sorted({m.element for inner in op.walk() for m in inner.memrefs() if m.space})
            yield f"a scalar loop over a tensor ({', '.join(types)})"
        elif _GATHERS.match(op.name):
            yield f"{op.name.rpartition('.')[2]} of {op.memrefs()[0].element}"
        elif op.name in _DMAS:
            for type_ in map(op.types.__getitem__, op.operands):
                if (view := memref(type_)) and view.space == "gm" and _column(view.shape, type_):
                    yield f"a DMA of {view.element} whose elements are not neighbours"


def _column(shape: tuple[int, ...], type_: str) -> bool:
    large = min(shape, default=0) > 0 and math.prod(shape) > LARGEST_COLUMN
    return large and (shape[-1] == 1 or bool(_STRIDED.search(type_)))


def _scalar_loop(loop: Op) -> bool:
    """Whether the compiler made this loop to do a tensor's work one element at a time.

    Its loops over whole rows look the same, but for the DMA or vector operation inside.
    """
    inner = list(loop.walk())[1:]
    on_tiles = (op for op in inner if op.name.startswith("hivm.hir.") or op.name == "func.call")
    if any(not m.single for op in on_tiles if not op.results for m in op.memrefs()):
        return False
    accesses = (op for op in inner if op.name in ("memref.load", "memref.store"))
    return "ExtractedLoadOrStore" in loop.text or any(
        m.space == "ub" and not m.single for op in accesses for m in op.memrefs()
    )


def _shares_work(vector: Op) -> bool:
    """Whether any result is stored by both units, and not by the first alone."""

    def stores(op: Op) -> bool:
        if "limit_sub_block_id0" in op.text:
            return False
        return op.name == "hivm.hir.store" or any(stores(o) for r in op.regions for o in r.ops)

    return stores(vector) or not any("limit_sub_block_id0" in op.text for op in vector.walk())


def _handover_loops(op: Op) -> list[Op]:
    """The innermost loops in which the cube both multiplies and waits for the vector units."""
    inner = [loop for r in op.regions for child in r.ops for loop in _handover_loops(child)]
    if inner or op.name not in _LOOPS or "autoblockify.subloop" in op.text:
        return inner
    names = {child.name for child in op.walk()}
    return [op] if {"hivm.hir.mmadL1", "hivm.hir.sync_block_wait"} <= names else []


def _staged(loop: Op) -> bool:
    """Each of the compiler's three pipelines leaves its own mark on a loop."""
    return any(
        "hivm.loop_core_type" in op.text  # split into stages of a few iterations
        or "ssbuffer.if" in op.text  # stages that run whenever their input is ready
        or (op.name == "hivm.hir.sync_block_wait" and bool(op.operands))  # skewed, rotating flags
        for op in loop.walk()
    )
