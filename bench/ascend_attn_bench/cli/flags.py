"""The flags that commands share, above all for choosing layers: by model, or field by field."""

import argparse
import os
import shlex
from collections.abc import Sequence
from dataclasses import fields, replace
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ascend_attn.chips import CHIPS, Chip, chip_named
from ascend_attn.layers.mask import OPTIONS, Mask
from ascend_attn.layers.shard import WHOLE
from ascend_attn.samples import Layer
from ascend_attn.samples.layer import dtype_name
from ascend_attn_bench.workloads.models import PRESETS, read_model
from ascend_attn_bench.workloads.shapes import Deployment, Shape

DTYPES = {dtype_name(dtype): dtype for dtype in (torch.bfloat16, torch.float16, torch.float32)}
KV_DTYPES = {"auto": None, "int8": torch.int8, "fp8": torch.float8_e4m3fn}


def positive(text: str) -> int:
    """An argparse type for a count, as in 256, 8K or 1M."""
    digits = text.strip().upper()
    unit = {"K": 1 << 10, "M": 1 << 20}.get(digits[-1:], 1)
    digits = digits[:-1] if unit > 1 else digits
    if not digits.isdecimal() or int(digits) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number such as 16 or 8K")
    return int(digits) * unit


def output_file(text: str) -> Path:
    """An argparse type that refuses a path now that could not be written after minutes of work."""
    path = Path(text).expanduser()
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder, not a file")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {str(path.parent)!r} does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be written")
    return path


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        action="extend",
        nargs="+",
        metavar="NAME_OR_FOLDER",
        help=f"a folder with a config.json, a hub name, or a preset: {', '.join(PRESETS)}",
    )
    add("--tp", action="extend", nargs="+", type=positive, metavar="N", help="tensor ranks (1)")
    add("--dtype", choices=DTYPES, help="(the checkpoint's, or bfloat16)")
    add("--kv-dtype", choices=KV_DTYPES, default="auto", help="(auto: as serving would choose)")
    add("--scales", choices=("tensor", "head", "channel"), help="of int8 or fp8")
    add("--page-size", type=positive, default=128, metavar="N", help="tokens in a page (128)")
    add("--batch-invariant", action="store_true")

    add = parser.add_argument_group("shape", "Each overrides the model's own value.").add_argument
    for flag, meaning in (
        ("--heads", "query heads, of all ranks together"),
        ("--kv-heads", "KV heads, of all ranks together"),
        ("--head-dim", "the head size, or the rank of a latent cache"),
        ("--v-head-dim", "V's head size, if it differs"),
        *((f"--{name}", each.metadata["meaning"]) for name, each in OPTIONS.items()),
    ):
        add(flag, type=positive, metavar="N", help=meaning)
    add("--rope-dim", type=int, metavar="N", help="makes the cache latent (MLA)")
    add(
        "--shard",
        type=int,
        nargs=3,
        metavar=("RANK", "RANKS", "INTERLEAVE"),
        help="of a latent cache",
    )
    add("--mods", metavar="FILE_OR_MODULE", help="defines score_mod, mask_mod or key_bounds")
    add("--softcap", type=float, metavar="X")
    add("--alibi", action="store_const", const=True)
    add("--sinks", action="store_const", const=True)
    add("--non-causal", dest="causal", action="store_const", const=False)
    add("--no-cache", dest="cached", action="store_const", const=False, help="varlen_attention")


def layers_from(args: argparse.Namespace, default: Sequence[str] = ("qwen3-8b",)) -> list[Layer]:
    """The distinct layers on one rank, for every model and every number of ranks asked for."""
    overrides = _overrides(args)
    models = args.model or (default[:1] if overrides else default)
    layers = [
        _changed(shape, overrides).on_rank(replace(_deployment(args, model.deployment), tp=tp))
        for model in map(read_model, models)
        for shape in model.shapes
        for tp in args.tp or [1]
    ]
    if args.mods:
        module = _load_module(args.mods)
        layers = [layer.with_mods(module) for layer in layers]
    return list(dict.fromkeys(layers))


def _load_module(name: str) -> ModuleType:
    try:
        if not name.endswith(".py"):
            return import_module(name)
        spec = util.spec_from_file_location(name, Path(name).expanduser())
        assert spec and spec.loader
        spec.loader.exec_module(module := util.module_from_spec(spec))
    except Exception as error:  # whatever the user's file raises
        raise ValueError(f"--mods {name}: {type(error).__name__}: {error}") from error
    return module


def chips_from(args: argparse.Namespace, default: Sequence[Chip]) -> list[Chip]:
    """Those that `--chip` names, or else those of `default` that can read the cache."""
    able = [chip for chip in CHIPS.values() if chip.fp8 or args.kv_dtype != "fp8"]
    chips = [*map(chip_named, args.chip or [])] or [c for c in default if c in able] or [*default]
    for chip in chips:
        if chip not in able:
            raise ValueError(f"{chip.name} has no FP8: choose --chip {able[0].name}, or int8")
    return list(dict.fromkeys(chips))


def names_a_shape(args: argparse.Namespace) -> bool:
    """Whether any flag of `add_shape_arguments` was given a value of the user's own."""
    usual = _deployment(args, Deployment()) == Deployment()
    return bool(args.model or args.tp or args.mods or _overrides(args) or not usual)


def flags_for(layer: Layer) -> list[str]:
    """Flags that `layers_from` turns back into this layer, with no need of its model."""
    g = layer.geometry
    kv_dtype = next((name for name, dtype in KV_DTYPES.items() if dtype == g.kv_dtype), None)
    values = {
        "--heads": g.q_heads,
        "--kv-heads": g.kv_heads,
        "--head-dim": g.head_dim,
        "--v-head-dim": g.v_head_dim != g.head_dim and g.v_head_dim,
        "--rope-dim": g.latent and str(g.rope_dim),
        **{f"--{name}": size for name, size in g.mask.sizes().items()},
        "--shard": g.mask.shard.ranks > 1 and "{} {} {}".format(*g.mask.shard),
        "--mods": layer.mods_module and shlex.quote(layer.mods_module["__name__"]),
        "--softcap": layer.softcap,
        "--dtype": dtype_name(g.dtype),
        "--kv-dtype": kv_dtype,
        "--scales": kv_dtype and layer.scales[0],
        "--page-size": g.page_size,
    }
    switches = {
        "--alibi": layer.alibi,
        "--sinks": layer.sinks,
        "--non-causal": not g.mask.causal,
        "--no-cache": not g.paged,
        "--batch-invariant": g.batch_invariant,
    }
    given = [f"{flag} {value}" for flag, value in values.items() if value]
    return given + [flag for flag, on in switches.items() if on]


def _overrides(args: argparse.Namespace) -> dict[str, Any]:
    names = "causal", "shard", *OPTIONS, *(field.name for field in fields(Shape))
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def _changed(shape: Shape, overrides: dict[str, Any]) -> Shape:
    mask = {"causal": shape.mask.causal, **shape.mask.sizes()}
    mask |= {name: overrides[name] for name in ("causal", *OPTIONS) if name in overrides}
    others = {name: value for name, value in overrides.items() if name not in (*mask, "shard")}
    shard = overrides.get("shard", WHOLE) if shape.cached else WHOLE  # MLA's prefill has no shards
    changed = replace(Mask.of(**mask), shard=shard)  # type: ignore[arg-type]
    return replace(shape, mask=changed, **others)


def _deployment(args: argparse.Namespace, checkpoint: Deployment) -> Deployment:
    return Deployment(
        dtype=DTYPES.get(args.dtype, checkpoint.dtype),
        kv_dtype=KV_DTYPES[args.kv_dtype] or checkpoint.kv_dtype,
        scales=args.scales or checkpoint.scales,
        page_size=args.page_size,
        batch_invariant=args.batch_invariant,
    )
