"""Reads a safetensors checkpoint: one file, or the shards of an index."""

import json
import os
from pathlib import Path

import torch

from .._arguments import PathLike, refuse
from .._errors import Error, Status

_INDEX = ".safetensors.index.json"


def read_checkpoint(path: PathLike) -> dict[str, torch.Tensor]:
    """Every tensor by its name. They map the files, so nothing large is read yet."""
    if not isinstance(path, (str, os.PathLike)):
        raise refuse("path", path, "a safetensors file, an index of them, or a folder with either")
    file = _file_in(Path(path)) if Path(path).is_dir() else Path(path)
    if file.suffix != ".json":
        return _read_file(file)

    shards: dict[str, dict[str, torch.Tensor]] = {}
    tensors = {}
    for name, shard in _read_index(file).items():
        if shard not in shards:
            shards[shard] = _read_file(file.parent / shard, f", which should hold {name},")
        if name not in shards[shard]:
            raise Error(f"{name} is not in {shard}, where {file} puts it", Status.FILE_FAILED)
        tensors[name] = shards[shard][name]
    return tensors


def _file_in(folder: Path) -> Path:
    for name in (f"model{_INDEX}", "model.safetensors"):
        if (folder / name).exists():
            return folder / name
    files = sorted(folder.glob(f"*{_INDEX}")) or sorted(folder.glob("*.safetensors"))
    if len(files) != 1:
        found = ", ".join(file.name for file in files) or "neither"
        raise Error(
            f"{folder} must hold one index or one safetensors file, but has {found}",
            Status.FILE_FAILED,
        )
    return files[0]


def _read_index(file: Path) -> dict[str, str]:
    try:
        index = json.loads(file.read_bytes())
    except (OSError, ValueError) as problem:
        raise Error(f"{file} cannot be read: {problem}", Status.FILE_FAILED) from None
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict):
        raise Error(f"{file} has no weight_map, so it is not an index", Status.FILE_FAILED)
    for name, shard in shards.items():
        if not isinstance(shard, str) or Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise Error(
                f"{file} puts {name} in {shard!r}, but a shard must be in the index's folder",
                Status.FILE_FAILED,
            )
    return shards


def _read_file(file: Path, role: str = "") -> dict[str, torch.Tensor]:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError:
        raise Error(
            "reading a checkpoint needs safetensors: pip install 'fp8rt[torch]'", Status.UNAVAILABLE
        ) from None
    try:
        with torch.device("cpu"):
            tensors: dict[str, torch.Tensor] = load_file(file)
    except (OSError, SafetensorError) as problem:
        raise Error(f"{file}{role} cannot be read: {problem}", Status.FILE_FAILED) from None
    return tensors
