"""include/fp8rt.h against the ctypes declarations, the library and its own example."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import pytest

import fp8rt
from fp8rt import _abi
from fp8rt._library import _load, lib

ROOT = Path(__file__).parents[2]
LIBRARY = Path(_load()._name).resolve()
HEADER = re.sub(r"/\*.*?\*/", "", (ROOT / "include/fp8rt.h").read_text(), flags=re.DOTALL)

STRUCTS = {
    kind: "fp8rt" + re.sub("[A-Z]", r"_\g<0>", kind.__name__.removesuffix("Record")).lower()
    for kind in _abi.Struct.__subclasses__()
}
CONSTANTS = {
    **{name: value for name, value in vars(_abi).items() if name.isupper() and type(value) is int},
    **{status.name: status.value for status in fp8rt.Status},
}
SCALARS = {
    None: "void",
    ctypes.c_char: "char",
    ctypes.c_char_p: "char*",
    ctypes.c_void_p: "void*",
    ctypes.c_int32: "int32_t",
    ctypes.c_int64: "int64_t",
    ctypes.c_uint32: "uint32_t",
    ctypes.c_uint64: "uint64_t",
    ctypes.c_float: "float",
    ctypes.c_double: "double",
}

# Plain<T> is T as ctypes can say it: without const, and with void for an opaque struct.
PRELUDE = """
#include <type_traits>
#include "fp8rt.h"
template <class T> struct Strip { using type = T; };
template <class T> using Plain = typename Strip<std::remove_const_t<T>>::type;
template <class T> struct Strip<T*> { using type = Plain<T>*; };
template <class R, class... A> struct Strip<R(A...)> { using type = Plain<R>(Plain<A>...); };
template <class T> using Same = T;
""" + "".join(
    f"template <> struct Strip<{name}> {{ using type = void; }};\n"
    for name in re.findall(r"typedef struct (\w+) \1;", HEADER)
)


def spell(kind):
    if kind in SCALARS or kind in STRUCTS:
        return {**SCALARS, **STRUCTS}[kind]
    if issubclass(kind, ctypes.Array):
        return f"{spell(kind._type_)}[{kind._length_}]"
    if hasattr(kind, "_argtypes_"):
        return f"Same<{signature(kind._restype_, *kind._argtypes_)}>*"
    return spell(kind._type_) + "*"


def signature(result, *arguments):
    return f"{spell(result)}({', '.join(map(spell, arguments))})"


def has_type(expression, spelling):
    return f"std::is_same_v<Plain<decltype({expression})>, {spelling}>"


def complaints(claims):
    source = PRELUDE + "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", "-xc++", "-"]
    result = subprocess.run(
        [*command, "-I", ROOT / "include"], input=source, text=True, capture_output=True
    )
    return result.stderr if result.returncode else ""


def test_nothing_of_the_header_is_missing():
    assert set(re.findall(r"\bfp8rt_(\w+)\(", HEADER)) == set(_abi.FUNCTIONS)
    assert set(re.findall(r"\bFP8RT_(\w+) =", HEADER)) == set(CONSTANTS)
    assert set(re.findall(r"typedef struct (\w+) {", HEADER)) == set(STRUCTS.values())


def test_constants_structs_and_signatures_agree():
    claims = [f"FP8RT_{name} == {value}" for name, value in CONSTANTS.items()]
    for kind, name in STRUCTS.items():
        claims.append(f"sizeof({name}) == {ctypes.sizeof(kind)}")
        for field, field_type in kind._fields_:
            claims.append(f"offsetof({name}, {field}) == {getattr(kind, field).offset}")
            claims.append(has_type(f"{name}::{field}", spell(field_type)))
    for name, types in _abi.FUNCTIONS.items():
        claims.append(has_type(f"fp8rt_{name}", signature(*types)))
    assert complaints(claims) == ""


def test_a_wrong_signature_would_be_noticed():
    wrong = has_type("fp8rt_stream_value", signature(ctypes.c_int32, ctypes.c_void_p))
    assert "fp8rt_stream_value" in complaints([wrong])


@pytest.mark.parametrize("name", _abi.FUNCTIONS)
def test_the_library_exports(name):
    assert getattr(lib, name).__name__ == f"fp8rt_{name}"


def test_the_library_exports_nothing_else():
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", LIBRARY], text=True)
    names = {line.split()[-1].partition("@")[0] for line in symbols.splitlines()}
    assert names - {"FP8RT_1", "FP8RT_1.1"} == {f"fp8rt_{name}" for name in _abi.FUNCTIONS}


def test_the_headers_example_is_c99_and_runs(tmp_path):
    opening = (ROOT / "include/fp8rt.h").read_text().partition("#ifndef")[0]
    example = re.findall(r"^ \*     (.*)", opening, re.MULTILINE)
    (tmp_path / "main.c").write_text("\n".join(example) + "\n")
    # A wheel holds the library under another name than the one that the loader asks for.
    (tmp_path / "libfp8rt.so.1").symlink_to(LIBRARY)
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    command = [os.environ.get("CC", "cc"), *strict, "-I", ROOT / "include", "main.c"]
    subprocess.run([*command, "libfp8rt.so.1", f"-Wl,-rpath,{tmp_path}"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], text=True) == "21 6\n6 5\n"


def test_versions_agree():
    version = lib.version()
    assert fp8rt.__version__ == f"{version // 10000}.{version // 100 % 100}.{version % 100}"
    assert f'\nversion = "{fp8rt.__version__}"' in (ROOT / "pyproject.toml").read_text()
