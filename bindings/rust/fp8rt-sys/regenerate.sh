#!/usr/bin/env bash
# Writes src/bindings.rs from fp8rt.h. The result is committed, so that users need no libclang.
# Run it after each change to the header, and then `make test-rust`.
set -euo pipefail
source "$(dirname "$0")/../../../tools/setup.sh"

if ! have bindgen && ! apt_install bindgen libclang-dev; then
  say "bindgen is needed, with libclang (cargo install bindgen-cli)"
  exit 1
fi

bindings=bindings/rust/fp8rt-sys/src/bindings.rs
# The header's constants are int32_t values, but C gives each anonymous enum an unsigned type. The
# second edit brings an older bindgen's output to this edition.
bindgen include/fp8rt.h --allowlist-file 'include/fp8rt\.h' --no-recursive-allowlist --use-core \
  --ctypes-prefix ::core::ffi --with-derive-default --no-doc-comments --no-layout-tests |
  sed -E '/^pub type _bindgen_ty_/d; s/: _bindgen_ty_[0-9]+ =/: i32 =/' |
  sed -E 's/^extern "C"/unsafe &/' >"$bindings"
rustfmt --edition 2024 "$bindings"
