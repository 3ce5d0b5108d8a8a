#include <array>
#include <fp8rt.hpp>
#include <iostream>

int main() {
  using namespace fp8rt;
  Context context;
  Tensor x(context, {.rows = 2, .cols = 3});
  Tensor q(context, {.dtype = DType::e4m3fn, .rows = 2, .cols = 3});
  Tensor y(context, {.rows = 2, .cols = 2});
  Scaler dynamic(context, {.format = DType::e4m3fn});

  x.upload(std::array{1.F, 2.F, 4.F, 0.F, -1.F, 2.F});
  quantize(dynamic, x, q);
  matmul(q, q.transposed(), y);
  const auto product = y.to_vector<float>();
  std::cout << product[0] << ' ' << product[1] << '\n' << product[2] << ' ' << product[3] << '\n';
}
