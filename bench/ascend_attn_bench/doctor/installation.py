"""Problems that show in package metadata and the environment, with nothing imported."""

import csv
import os
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from ascend_attn_bench.doctor import Problem
from ascend_attn_vllm import selection

PACKAGES = ("ascend-attn", "torch", "torch-npu", "triton-ascend", "triton", "vllm", "vllm-ascend")
PLUGIN = "ascend_attn"
COMPILER = "3.6.0.post4"  # the triton-ascend with which the shipped kernels pass the gate


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def notes() -> Iterator[str]:
    """What is worth knowing, though nothing is broken."""
    if (installed := version("triton-ascend")) not in (None, COMPILER):
        yield (
            f"triton-ascend is {installed}, but ascend-attn's kernels were compiled and fitted "
            f"with {COMPILER}. Run `ascend-attn check --model MODEL` before serving, and leave "
            "the self-check on."
        )


def problems() -> Iterator[Problem]:
    on_ascend = version("torch-npu") is not None
    yield from _packages(on_ascend)
    yield from _overwritten_triton()
    yield from _selection(on_ascend)
    if on_ascend:
        yield from _cann()


def _packages(on_ascend: bool) -> Iterator[Problem]:
    if on_ascend and not version("triton-ascend"):
        yield Problem(
            "triton-ascend is not installed, and upstream Triton has no NPU backend.",
            "Install the triton-ascend that your vllm-ascend requires.",
        )
    for package in ("vllm", "vllm-ascend") if on_ascend else ("vllm",):
        if not version(package):
            yield Problem(
                f"{package} is not installed. The library works without it; serving does not.",
                f"Install {package} {selection.SERIES}.",
            )
            continue
        try:
            selection.require_series(package)
        except RuntimeError as error:
            cause, _, remedy = str(error).partition(". ")
            yield Problem(f"{cause}.", remedy)


def _overwritten_triton() -> Iterator[Problem]:
    # triton-ascend requires triton and replaces its files, so having both is normal.
    installed = version("triton-ascend")
    if not installed:
        return
    package = metadata.distribution("triton-ascend")
    changed = [
        name
        for name, _, size in csv.reader((package.read_text("RECORD") or "").splitlines())
        if name.startswith("triton/") and size and _size(package.locate_file(name)) != int(size)
    ]
    if changed:
        yield Problem(
            f"triton was installed over triton-ascend, or removed from under it: {changed[0]} "
            f"is one of {len(changed)} changed or missing files.",
            f"Run `pip install --force-reinstall --no-deps triton-ascend==={installed}`.",
        )


def _size(path: object) -> int | None:
    file = Path(str(path))
    return file.stat().st_size if file.is_file() else None


def _selection(on_ascend: bool) -> Iterator[Problem]:
    try:
        selection.selected()
    except ValueError as error:
        cause, _, remedy = str(error).rpartition(". ")
        yield Problem(f"{cause}.", remedy)

    listed = os.environ.get("VLLM_PLUGINS")
    for name in (PLUGIN, "ascend") if on_ascend else (PLUGIN,):
        if listed is not None and name not in listed.split(","):
            yield Problem(
                f"VLLM_PLUGINS={listed!r} omits {name}, so vLLM skips that plugin silently.",
                f"Add {name} to the list, with commas and no spaces, or unset VLLM_PLUGINS.",
            )


def _cann() -> Iterator[Problem]:
    home = os.environ.get("ASCEND_HOME_PATH", "")
    source = "Run `source /usr/local/Ascend/ascend-toolkit/set_env.sh`, or your CANN's own."
    if not home:
        yield Problem("CANN's environment is not sourced: ASCEND_HOME_PATH is unset.", source)
    elif not os.path.isdir(home):
        yield Problem(f"ASCEND_HOME_PATH={home!r} is not a folder.", source)
    elif not shutil.which("bisheng") and not os.environ.get("TRITON_NPU_COMPILER_PATH"):
        yield Problem("CANN's compiler, bisheng, is not on PATH.", source)
