// One call of an operation: it declares what it reads and writes, adds its steps, and submits them.
// The rules that all operations share are checked here, before anything runs.
#pragma once

#include <array>
#include <optional>

#include "core/scaler.hpp"
#include "core/scratch.hpp"
#include "core/short_list.hpp"
#include "core/steps.hpp"
#include "core/tensor.hpp"
#include "ops/plan.hpp"

namespace fp8rt {

struct Run {
  Stream stream = 0;
  Address workspace = 0;
  u64 workspace_bytes = 0;
  Plan* plan = nullptr;
};

enum class Access : u8 { read, write };

class Call {
 public:
  Call(const char* operation, Context& context, const Run& run);

  Backend& backend() const { return context_.backend(); }
  bool is_planned() const { return run_.plan != nullptr; }
  Scratch& scratch() { return *scratch_; }

  void use(const char* name, const Tensor& tensor, Access access);
  /// As quantizing uses it: a dynamic scaler's state is left alone, and may be absent. Returns
  /// the scaler for one quantizing step.
  ScalerView use(const char* name, const Scaler& scaler);
  void use(const char* name, const Context& owner, const Matrix& matrix, Access access);

  template <class Specific>
  void add(Specific&& step) {
    steps_.emplace_back(std::forward<Specific>(step));
  }

  /// Runs the steps added so far, or adds them to the plan.
  void submit();
  /// Follows the `submit` of steps that change the scaler's state.
  void renew(const Scaler& scaler) const;

 private:
  struct Operand {
    const char* name;
    const char* part;
    Matrix matrix;
    Access access;
    Extent extent = matrix.extent();
  };

  void check_context(const char* name, const Context& owner) const;
  void declare(const Operand& operand);
  void check_memory(const Operand& operand) const;
  void retain_operands() const;

  const char* operation_;
  Context& context_;
  Run run_;
  Graph* graph_ = nullptr;                  ///< Ours, if one records the call.
  std::array<const Scaler*, 2> delayed_{};  ///< Those that it quantizes with.
  std::optional<Scratch> scratch_;
  ShortList<Operand, 16> operands_;
  ShortList<Step, 4> steps_;
};

}  // namespace fp8rt
