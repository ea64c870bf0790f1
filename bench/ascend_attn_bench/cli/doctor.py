"""Show the versions, the chip and the backend that vLLM would choose, with a remedy for each
problem. Exits with 1 if there is one. With --model, any other flag is one of `vllm serve`."""

import argparse
import json
import platform
from collections.abc import Iterator
from pathlib import Path

from ascend_attn_bench.doctor import Problem, installation, probes
from ascend_attn_bench.doctor.layers import REFUSED
from ascend_attn_vllm import selection

PASSES_FLAGS_ON = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "a folder or a hub name: say which of its layers we would take, and load no weights"
    parser.add_argument("--model", help=meaning)
    parser.add_argument("--tp", type=int, metavar="N", help="tensor ranks (1)")


def run(args: argparse.Namespace) -> int:
    words = _serve_words(args)
    _show("python", f"{platform.python_version()} on {platform.machine()}")
    for package in installation.PACKAGES:
        _show(package, installation.version(package) or "not installed")
    device = probes.ask("device")
    problems = [*installation.problems(), *_examine_device(device), *_examine_plugin()]
    if words and device.answered:
        problems += _examine_model(device.text.split()[-1], words)

    for note in installation.notes():
        print(f"\nNote:    {note}")
    for problem in problems:
        print(f"\nProblem: {problem.cause}\nRemedy:  {problem.remedy}")
    if not problems:
        print("\nNo problem found. `ascend-attn check` tests the kernels on this device.")
    return int(bool(problems))


def _serve_words(args: argparse.Namespace) -> list[str]:
    """The model and its flags, as `vllm serve` takes them."""
    if args.model is None:
        if args.passed_on or args.tp:
            raise ValueError(f"{(*args.passed_on, '--tp')[0]} needs --model")
        return []
    model, path = args.model.strip(), Path(args.model.strip()).expanduser().absolute()
    if model and path.exists():
        model = str(path if path.is_dir() else path.parent)
    elif model.count("/") != 1 or not model[0].isalnum():
        raise ValueError(f"model {args.model!r} is neither a folder nor a hub name (owner/model)")
    return [model, *args.passed_on, *([] if args.tp is None else ["-tp", str(args.tp)])]


def _examine_model(chip: str, words: list[str]) -> Iterator[Problem]:
    reply = probes.ask("layers", chip, *words)
    _show("model", " ".join(words))
    if not reply.answered:
        yield Problem(
            f"vllm-ascend cannot build the model here: {reply.text}",
            "Give the flags that you serve it with, such as --trust-remote-code.",
        )
        return
    for subject, verdict, detail in json.loads(reply.text):
        _show(f"  {subject}", f"{verdict}: {detail}")
        if verdict == REFUSED:
            yield Problem(
                f"`vllm serve` would stop, and refuse {subject}.",
                f"Change what is named above, or {selection.BACK_TO_STOCK}.",
            )


def _examine_device(reply: probes.Reply) -> Iterator[Problem]:
    _show("kernels run on", reply.text if reply.answered else "nothing")
    if not reply.answered:
        yield Problem(
            f"The kernels cannot load: {reply.text}",
            "Mend any problem above first. `python -c 'import ascend_attn'` gives the traceback; "
            "it needs torch and Triton, and on an Ascend host `npu-smi info` must list a device.",
        )
    elif "interpreter" in reply.text and installation.version("torch-npu"):
        yield Problem("TRITON_INTERPRET keeps the kernels off the NPU.", "Unset it.")


def _examine_plugin() -> Iterator[Problem]:
    if not installation.version("vllm"):
        _show("plugin", "has no vLLM to load into")
        return
    reply = probes.ask("backend")
    loads = reply.answered and reply.text.startswith("ascend_attn_vllm.")
    _show("plugin", "loads" if loads else "does not load")
    if not selection.requested():
        _show("backend", f"stock; set {selection.VARIABLE}=triton for ours")
    elif selection.requested().lower() != "triton" or not reply.answered:
        _show("backend", "none: vLLM would not start")
    else:
        _show("backend", reply.text)
    if not loads:
        outcome = f"chooses {reply.text}" if reply.answered else f"fails: {reply.text}"
        yield Problem(
            f"With {selection.VARIABLE}=triton, vLLM {outcome}",
            "Mend any problem above first. Then install ascend-attn with pip in vLLM's own "
            "environment: vLLM finds plugins by their entry points, not on PYTHONPATH.",
        )


def _show(name: str, value: str) -> None:
    print(f"{name:16}{value}", flush=True)
