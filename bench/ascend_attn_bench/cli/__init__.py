"""Attention kernels in Triton for Ascend NPUs: check, measure and tune them."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

COMMANDS = {
    "doctor": "show versions, the chip, and which layers of a model we would take",
    "check": "compare every operation with the reference, on this device or in a simulator",
    "bench": "time the kernels beside their peers, or estimate them with no accelerator",
    "compare": "serve a model with stock attention and with ours, under the same load",
    "tune": "search for the fastest tiles, and save them for the backend",
    "compile": "put the kernels through the Ascend compiler, with no NPU",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 on success, 1 for a finding, such as a mismatch, and 2 for an error."""
    words = list(sys.argv[1:] if argv is None else argv)
    command = _parser().parse_args(words[:1] or ["--help"]).command
    try:
        return _run(command, words[1:])
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, RuntimeError, ImportError) as error:
        if os.environ.get("ASCEND_ATTN_TRACEBACK"):
            raise
        remedy = "; run `ascend-attn doctor`" if isinstance(error, ImportError) else ""
        print(f"ascend-attn {command}: error: {error}{remedy}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ascend-attn",
        description=__doc__,
        epilog="`ascend-attn COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=version("ascend-attn"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _run(command: str, words: Sequence[str]) -> int:
    if "--compiled" in words:  # the simulator leaves any accelerator alone
        os.environ["TRITON_INTERPRET"] = "1"
    # Only the chosen command is imported: `doctor` has to work where torch is broken.
    module = importlib.import_module(f"ascend_attn_bench.cli.{command}")
    passes_on = getattr(module, "PASSES_FLAGS_ON", False)
    parser = argparse.ArgumentParser(
        prog=f"ascend-attn {command}", description=module.__doc__, allow_abbrev=not passes_on
    )
    module.add_arguments(parser)
    if not passes_on:
        return module.run(parser.parse_args(words))
    args, passed_on = parser.parse_known_args(words)
    return module.run(argparse.Namespace(**vars(args), passed_on=passed_on))
