"""The process that drives the Ascend compiler: `python worker.py`, with TRITON_INTERPRET=0.

It reads pickled requests from stdin and answers each with the compiler's log, scheduled program
and buffer plans. Every stage runs, down to hivmc's LLVM IR. Only CANN's last step, `bisheng`, is a
stub, so it needs no CANN and no NPU.
"""

import hashlib
import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import toolkit  # type: ignore[import-not-found]  # its package would import torch
import triton
from triton.backends.ascend import compiler as ascend
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import get_cache_manager

# A kernel that fits takes up to 80 seconds. For one that does not, the compiler tries twenty
# orders of placing its buffers before it reports an overflow, and that can take minutes.
CPU_SECONDS = 180
TOOLCHAIN = version("triton-ascend"), *(Path(f).read_text() for f in (__file__, toolkit.__file__))
FLAGS = (
    *toolkit.PRINT_FLAGS,
    "--enable-print-memory-allocated-size",
    "--enable-vf-stack-overflow-retry=false",
)


def answer(
    kernel: Any, bound: tuple, options: dict, arch: str, cores: int, limit: int | None
) -> dict[str, Any]:
    """With a `limit`, the size of the unified buffer, the compiler stops at its first overflow."""
    target = GPUTarget("npu", arch, 0)
    options = {**options, "block_compile_context": (arch, cores, (False, cores, 2 * cores), None)}
    _, *variant = kernel._pack_args(ascend.AscendBackend(target), dict(options), *bound, None)
    source = ASTSource(kernel, *variant)
    identity = source.hash(), source.signature, sorted(options.items()), limit
    return _cached(identity, lambda: _compile(source, target, options, limit))


def _cached(identity: tuple, compute: Callable[[], dict]) -> dict:
    cache = get_cache_manager(hashlib.sha256(repr((TOOLCHAIN, identity)).encode()).hexdigest())
    if path := cache.get_file("schedule.json"):
        return json.loads(Path(path).read_text())
    result = compute()
    cache.put(json.dumps(result), "schedule.json", binary=False)
    return result


def _compile(source: ASTSource, target: GPUTarget, options: dict, limit: int | None) -> dict:
    """Run Triton's own pipeline, and take over where it would build the binary."""
    result: dict[str, Any] = {}

    def take_over(command: list, env: dict, _: Any, metadata: dict, *__: Any, **___: Any) -> None:
        # Variants often differ only in constants that the kernel never reads.
        identity = Path(command[1]).read_text(), command[2:-2], limit  # but for the paths
        result.update(_cached(identity, lambda: _schedule(command, env, limit)))
        result["coalesced"] = [metadata["coalesce_axis"], metadata["coalesce_factor"]]
        raise InterruptedError

    try:
        with mock.patch.object(ascend, "_run_vendor_npubin", take_over):
            triton.compile(source, target=target, options=options)
    except Exception:
        if not result:
            raise
    return result


def _schedule(command: list[str], env: dict, limit: int | None) -> dict[str, Any]:
    if limit:
        # A2 and A3 announce a retry. A5 does not, but in tuning mode it fails instead, silently.
        first = _run([*command, "--enable-tuning-mode"], env, once=True)
        if first["program"] or first["gave_up"] or first["buffers"].get("ub", 0) > limit:
            return {**first, "retried": False}
    return {**_run(command, env, once=False), "retried": True}


def _run(command: list[str], env: dict, once: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [*command, *FLAGS, f"--save-temps={folder}"]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        lines = []
        with subprocess.Popen(command, env=env, cwd=folder, text=True, **pipes) as compiler:
            if once:
                resource.prlimit(compiler.pid, resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 9))
            for line in compiler.stdout or ():
                lines.append(line)
                if once and "retrying compilation" in line:
                    compiler.terminate()
                    break
        output = "".join(lines)
        if compiler.returncode == -signal.SIGKILL:
            raise RuntimeError("the compiler was killed, perhaps for lack of memory")  # not cached
        finished = Path(folder, "module.hivm.opt.mlir").exists()
        return {
            "log": toolkit.PRINTED_MODULE.sub("", output),
            "program": toolkit.PRINTED_MODULE.findall(output)[0] if finished else "",
            "exit_status": compiler.returncode,
            **_memory(Path(folder)),
            "gave_up": CPU_SECONDS * (compiler.returncode == -signal.SIGXCPU),
        }


def _memory(folder: Path) -> dict[str, dict[str, int]]:
    """For each on-chip memory: the end of its highest buffer, and the most bytes alive at once."""
    buffers: dict[str, int] = {}
    alive: dict[str, int] = {}
    for plan in folder.glob("memory_info*.json"):
        for record in json.loads(plan.read_text())["Record"]:
            spans = sorted(
                (offset, offset + buffer["extent"] // 8, *buffer["life_time_in_ir"])
                for buffer in record["memory_info_array"]
                for offset in buffer["offset"]
            )
            scope = record["scope"]
            for _, end, born, _ in spans:
                buffers[scope] = max(buffers.get(scope, 0), end)
                alive[scope] = max(alive.get(scope, 0), _alive(spans, born))
    return {"buffers": buffers, "alive": alive}


def _alive(spans: list[tuple[int, ...]], time: int) -> int:
    """A result that overwrites its operand shares its bytes, which count once."""
    total = covered = 0
    for start, end, born, dies in spans:
        if born <= time <= dies:
            total, covered = total + max(end - max(start, covered), 0), max(covered, end)
    return total


def serve() -> None:
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Triton prints warnings, which must not land among the replies
    while requests.peek(1):
        request = pickle.load(requests)
        try:
            reply = answer(*pickle.loads(request))
        except Exception as error:
            reply = {"error": _root_cause(error)}
        pickle.dump(reply, replies)
        replies.flush()


def _root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each function on the way to it; the last shows the line."""
    while isinstance(error.__cause__, triton.CompilationError):
        error = error.__cause__
    return "".join(traceback.format_exception_only(error))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the client reports a Ctrl-C
    # A request imports torch, and torch-npu would fail to load over the stub of CANN.
    sys.modules["torch_npu"] = None  # type: ignore[assignment]
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    with tempfile.TemporaryDirectory() as home:
        toolkit.create_toolkit(Path(home), Path(shutil.which("true") or "/bin/true"))
        os.environ.update(ASCEND_HOME_PATH=home, PATH=f"{home}/bin:{os.environ['PATH']}")
        serve()
