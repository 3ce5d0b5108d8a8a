// PyTorch's wheels bring NVRTC 13.0, which never returns from some sources that later versions
// compile. A harmless edit can bring that on, so Hopper's main loops and the kernels that quantize
// groups are compiled with it, and CTest's time limit catches a hang.
#include "core/text.hpp"
#include "support.hpp"

namespace fp8rt::test {
namespace {

void every_main_loop_compiles(void** /*state*/) {
  std::string lines;
  int count = 0;
  for (const char* sums : {"fast", "promoted", "blocks", "rows"}) {
    const auto add = [&](const char* family, const std::string& rest) {
      lines += concat(family, " lhs=e4m3fn rhs=e4m3fn k=128 sums=", sums, ' ', rest, '\n');
      ++count;
    };
    add("matmul_sm90_split", "rows=64 cols=8 transposed=1");
    for (const char* tile : {"rows=128 cols=256 epilogue=plain", "rows=64 cols=128 epilogue=plain",
                             "rows=128 cols=128 epilogue=scale_bias"}) {
      add("matmul_sm90", concat(tile, " schedule=cooperative out=bfloat16 transposed=0"));
    }
    add("matmul_sm90_grouped",
        "rows=192 cols=128 epilogue=scale_bias schedule=cooperative out=bfloat16 transposed=0");
  }
  lines +=
      "matmul_sm90 lhs=e4m3fn rhs=e4m3fn k=128 sums=blocks rows=128 cols=128 epilogue=accumulate "
      "schedule=cooperative out=bfloat16 transposed=0\n";
  ++count;
  for (const char* loop : {"promotes=0 rows=16", "promotes=1 rows=64"}) {
    lines += concat("matmul_sm90_weight_only activations=bfloat16 weights=e4m3fn ", loop, '\n');
    ++count;
  }
  lines +=
      "matmul_sm80 lhs=e4m3fn rhs=e4m3fn mma=fp16 widen=warp sums=mx rows=64 cols=64 k=128 "
      "warps_down=2 warps_across=2 split=1 stages=3\n";
  ++count;
  const Session session;
  assert_ok(session.compile(lines));
  assert_int_equal(session.info().kernels_compiled, count);
}

void grouped_quantizing_compiles(void** /*state*/) {
  assert_ok(Session().compile(
      "cast_groups input=bfloat16 fnuz=0\nactivate_groups input=bfloat16 fnuz=0\n"));
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {JIT_TEST(every_main_loop_compiles),
                              JIT_TEST(grouped_quantizing_compiles)};
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
