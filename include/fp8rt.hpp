// fp8rt for C++20: move-only owners and functions that throw, over the C ABI of fp8rt.h.
//
// This program quantizes x and prints x @ x^T:
//
//     #include <fp8rt.hpp>
//     #include <iostream>
//
//     int main() {
//       fp8rt::Context context;  // the best device
//       fp8rt::Scaler dynamic(context, {.format = fp8rt::DType::e4m3fn});
//       fp8rt::Tensor x(context, {.rows = 2, .cols = 3});
//       fp8rt::Tensor q(context, {.dtype = fp8rt::DType::e4m3fn, .rows = 2, .cols = 3});
//       fp8rt::Tensor y(context, {.rows = 2, .cols = 2});
//
//       x.upload(std::vector<float>{1, 2, 4, 0, -1, 2});
//       fp8rt::quantize(dynamic, x, q);
//       fp8rt::matmul(q, q.transposed(), y);
//       for (float value : y.to_vector<float>()) std::cout << value << '\n';
//     }
//
// fp8rt.h gives the rules of each call and field; docs/cpp.md gives their names here, and what C++
// adds. Include this header alone: its parts may move.
//
// Every name is in the inline namespace v1. The library's own classes, such as its Tensor, are in
// plain fp8rt, and a program that links libfp8rt.a would otherwise have two definitions of each.
#pragma once

// IWYU pragma: begin_exports
#include "fp8rt/activation.hpp"
#include "fp8rt/cache.hpp"
#include "fp8rt/context.hpp"
#include "fp8rt/error.hpp"
#include "fp8rt/experts.hpp"
#include "fp8rt/linear.hpp"
#include "fp8rt/norm.hpp"
#include "fp8rt/operations.hpp"
#include "fp8rt/output.hpp"
#include "fp8rt/plan.hpp"
#include "fp8rt/scaler.hpp"
#include "fp8rt/stream.hpp"
#include "fp8rt/tensor.hpp"
#include "fp8rt/version.hpp"
// IWYU pragma: end_exports
