"""The file in which `ascend-attn tune` saves its tiles."""

import dataclasses
import fcntl
import functools
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ascend_attn.chips import chip_named
from ascend_attn.layers.geometry import Geometry
from ascend_attn.layers.mask import CAUSAL
from ascend_attn.layers.shard import WHOLE
from ascend_attn.tiling.tiling import Schedule, Tiling

FORMAT_VERSION = 2  # version 1 names no schedule: its tiles are for the automatic one
VARIABLE = "ASCEND_ATTN_TILES"
Key = tuple[str, Geometry, Schedule]  # the first is the chip's name
Table = dict[Key, Tiling]


def key(chip: str, geometry: Geometry, schedule: Schedule) -> Key:
    """The tiles of a layer serve all its shards."""
    if geometry.mask.shard != WHOLE:
        geometry = dataclasses.replace(
            geometry, mask=dataclasses.replace(geometry.mask, shard=WHOLE)
        )
    return chip, geometry, schedule


def default_path() -> Path:
    config = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    return Path(os.environ.get(VARIABLE) or config / "ascend-attn" / "tiles.json").expanduser()


def in_use() -> Table:
    """The user's tiles. The file may be absent, unless the variable names it."""
    path = default_path()
    if path.exists():
        stat = path.stat()
        return _load_once(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns))
    if os.environ.get(VARIABLE):
        raise ValueError(f"{VARIABLE} names {path}, which does not exist")
    return {}


@functools.lru_cache(maxsize=1)
def _load_once(path: Path, version: tuple[int, ...]) -> Table:
    return load(path)


def load(path: Path | str) -> Table:
    try:
        document = json.loads(Path(path).read_bytes())
        if (version := document["format_version"]) not in (1, FORMAT_VERSION):
            raise ValueError(f"its format is {version!r}, and this release reads 1 and 2")
        return dict(map(_read_entry, document["entries"]))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(
            f"cannot use the tuned tiles in {path}: {cause}. "
            "Delete the file to use the built-in tiles, or to tune again."
        ) from None


def save(path: Path | str, tilings: Mapping[tuple[str, Geometry], Tiling]) -> None:
    """Add to the file, keeping its other entries. A failed write leaves it as it was."""
    path = Path(path).resolve()  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    added = {key(*subject, tiling.schedule): tiling for subject, tiling in tilings.items()}
    with path.with_name(f"{path.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        draft = path.with_name(f"{path.name}.new")
        draft.write_text(_as_text((load(path) if path.exists() else {}) | added))
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def as_json(tiling: Tiling) -> dict[str, Any]:
    lists = {"packed": list(tiling.packed), "options": dict(tiling.options)}
    return dataclasses.asdict(tiling) | lists


def _as_text(table: Table) -> str:
    unused = vars(CAUSAL).items()  # left out, so that a release without them can read the file
    entries = [
        {
            "chip": chip,
            "geometry": {n: v for n, v in geometry.keywords().items() if (n, v) not in unused},
            "tiling": as_json(tiling),
        }
        for (chip, geometry, _), tiling in table.items()
    ]
    document = {"format_version": FORMAT_VERSION, "entries": entries}
    text = json.dumps(document, indent=1, default=lambda dtype: str(dtype).removeprefix("torch."))
    return text + "\n"


def _read_entry(entry: dict[str, Any]) -> tuple[Key, Tiling]:
    shape, sizes = entry["geometry"], entry["tiling"]
    dtypes = {name: getattr(torch, shape[name]) for name in ("dtype", "kv_dtype")}
    geometry = Geometry(**shape | dtypes)
    tuples = {"packed": tuple(sizes["packed"]), "options": tuple(sizes["options"].items())}
    tiling = Tiling(**sizes | tuples)
    tiling.check_for(geometry)
    return (chip_named(entry["chip"]).name, geometry, tiling.schedule), tiling
