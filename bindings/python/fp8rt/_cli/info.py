"""fp8rt info"""

from __future__ import annotations

import argparse
import platform
from importlib import metadata

from .. import Context, describe_system
from . import options as shared

_PACKAGES = ("numpy", "ml_dtypes", "torch", "jax", "matplotlib")


def add_to(commands: shared.Commands) -> None:
    summary = "show the devices, the libraries found or tried, and the cache"
    shared.add_device(shared.add_command(commands, "info", summary, run))


def run(options: argparse.Namespace) -> None:
    print(describe_system(options.device, cache_dir=options.cache_dir).rstrip())
    print(f"Python {platform.python_version()}: {', '.join(map(_version, _PACKAGES))}", flush=True)
    if options.device:
        # Opening it turns a device that cannot be used into a failure with its cause.
        Context(options.device, cache_dir=options.cache_dir)


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"
