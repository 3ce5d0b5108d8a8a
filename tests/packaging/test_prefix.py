"""C and C++ programs against a prefix that was moved after `cmake --install`."""

import os
import re
import shlex
from pathlib import Path

import pytest

PRODUCT = "21 6\n6 5\n"
CC = os.environ.get("CC", "cc")
RUNTIMES = r"(ld-linux.*|lib(c|m|dl|pthread|gcc_s|stdc\+\+|c\+\+|c\+\+abi))\.so\.\d+"


@pytest.fixture
def libraries(prefix):
    return next(prefix.glob("lib*/**/libfp8rt.so")).parent


@pytest.fixture
def c_program(prefix, consumers):
    """The example at the top of the installed header."""
    opening = (prefix / "include/fp8rt.h").read_text().partition("#ifndef")[0]
    program = consumers / "main.c"
    program.write_text("\n".join(re.findall(r"^ \*     (.*)", opening, re.MULTILINE)) + "\n")
    return program


def needed(run, binary):
    return re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", binary, LC_ALL="C"))


@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
def test_c99_by_pkg_config(run, libraries, c_program, static):
    query = ["pkg-config", "--cflags", "--libs", *["--static"] * static, "fp8rt >= 1.0"]
    flags = shlex.split(run(*query, PKG_CONFIG_PATH=libraries / "pkgconfig"))
    if static:
        flags[flags.index("-lfp8rt")] = "-l:libfp8rt.a"
    binary = c_program.with_suffix("")
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    run(CC, *strict, c_program, "-o", binary, *flags)
    assert ("libfp8rt.so.1" in needed(run, binary)) != static
    assert run(binary, LD_LIBRARY_PATH="" if static else libraries) == PRODUCT


@pytest.mark.parametrize(("language", "source"), [("C", "main.c"), ("CXX", "main.cpp")])
@pytest.mark.usefixtures("c_program")
def test_cmake_by_find_package(run, prefix, consumers, language, source):
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DLANGUAGE={language}", f"-DSOURCE={source}"]
    run("cmake", "-S", ".", "-B", "build", *options, cwd=consumers)
    run("cmake", "--build", "build", cwd=consumers)
    assert run(consumers / "build/with_fp8rt") == PRODUCT
    assert run(consumers / "build/with_fp8rt_static") == PRODUCT
    assert "libfp8rt.so.1" not in needed(run, consumers / "build/with_fp8rt_static")


def test_the_package_files_name_no_folder_of_the_build(libraries):
    files = [*libraries.glob("cmake/fp8rt/*"), libraries / "pkgconfig/fp8rt.pc"]
    assert len(files) > 3
    for file in files:
        assert str(Path(__file__).parents[2]) + "/" not in file.read_text()


def test_the_library_is_small_and_needs_only_the_runtimes(run, libraries, tmp_path):
    stripped = tmp_path / "stripped.so"
    run("strip", "-o", stripped, libraries / "libfp8rt.so")
    assert stripped.stat().st_size < 5_000_000
    names = needed(run, stripped)
    assert names
    assert [name for name in names if not re.fullmatch(RUNTIMES, name)] == []


def test_nothing_is_destroyed_at_exit_under_a_thread_that_is_still_in_a_call(run, libraries):
    imports = run("nm", "-D", "--undefined-only", libraries / "libfp8rt.so")
    assert "dlopen" in imports
    assert "__cxa_atexit" not in imports
