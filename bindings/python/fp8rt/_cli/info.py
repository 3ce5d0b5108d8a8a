"""fp8rt info"""

import argparse
import platform
from importlib import metadata

from .. import Context, Error, describe_system
from .._emulation import emulation_notice
from . import options as shared
from .output import one_line

_PACKAGES = ("numpy", "ml_dtypes", "torch", "jax", "matplotlib")


def add_to(commands: shared.Commands) -> None:
    summary = "show the device that will be used, the libraries found or tried, and the cache"
    shared.add_device(shared.add_command(commands, "info", summary, run))


def run(options: argparse.Namespace) -> None:
    failure = None
    try:
        context = Context(options.device, cache_dir=options.cache_dir)
        print(f"Will use {context.info.device}: {context.info.name}")
        if notice := emulation_notice(context) or emulation_notice(context, "block"):
            print(notice)
    except Error as error:
        failure = error
        print(f"No device will be used: {one_line(error)}")
    print(describe_system(options.device, cache_dir=options.cache_dir).rstrip())
    print(f"Python {platform.python_version()}: {', '.join(map(_version, _PACKAGES))}", flush=True)
    if failure and options.device:
        raise failure


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"
