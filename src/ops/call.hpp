// One call of an operation: it declares what it reads and writes, adds its steps, and submits them.
// The rules that all operations share are checked here, before anything runs.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "core/scaler.hpp"
#include "core/scratch.hpp"
#include "core/short_list.hpp"
#include "core/steps.hpp"
#include "core/tensor.hpp"

namespace fp8rt {

/// Calls that were checked and lowered to steps, but not run.
class Plan {
 public:
  struct Entry {
    const char* operation;
    std::vector<Step> steps;
    u64 scratch_bytes;  ///< Taken between the steps, besides what each takes for itself.
  };

  explicit Plan(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  Context& context() const { return *context_; }
  void add(Entry entry);

  u64 workspace_bytes() const { return workspace_bytes_; }
  std::string explain() const;
  void prepare() const;
  std::vector<std::string> configs(Space space) const;
  void tune(Tuning& tuning) const;

 private:
  std::vector<Step> all_steps() const;

  std::shared_ptr<Context> context_;
  std::vector<Entry> entries_;
  u64 workspace_bytes_ = 0;
};

struct Run {
  Stream stream = 0;
  Address workspace = 0;
  u64 workspace_bytes = 0;
  Plan* plan = nullptr;
};

enum class Access : u8 { read, write };

/// What an operand may be besides a plain matrix.
enum class Form : u8 { matrix, stack, padded, any };

class Call {
 public:
  Call(const char* operation, Context& context, const Run& run);

  Backend& backend() const { return context_.backend(); }
  bool is_planned() const { return run_.plan != nullptr; }
  Scratch& scratch() { return *scratch_; }

  void use(const char* name, const Tensor& tensor, Access access, Form form = Form::matrix);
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
  std::array<const Scaler*, 3> delayed_{};  ///< Those that it quantizes with.
  std::optional<Scratch> scratch_;
  ShortList<Operand, 16> operands_;
  ShortList<Step, 4> steps_;
};

// Checks of single arguments that several operations make.

inline void check_real(const char* name, const Matrix& matrix) {
  if (!is_real(matrix.dtype)) {
    invalid(name, " is ", matrix.dtype, ", but must be float32, float16 or bfloat16");
  }
}

inline void check_fp8(const char* name, const Matrix& matrix) {
  if (!is_fp8(matrix.dtype)) invalid(name, " is ", matrix.dtype, ", but must be FP8");
}

/// `reason` completes "... but must be 3x4".
inline void check_size(const char* name, const Matrix& matrix, i64 rows, i64 cols,
                       const char* reason) {
  if (matrix.rows != rows || matrix.cols != cols) {
    invalid(name, " is ", matrix, ", but must be ", rows, 'x', cols, ", ", reason);
  }
}

/// The same, of what may be a stack.
inline void check_shape_is(const char* name, const Matrix& matrix, const Matrix& shape,
                           const char* reason) {
  if (matrix.rows != shape.rows || matrix.cols != shape.cols || matrix.matrices != shape.matrices) {
    invalid(name, " is ", matrix, ", but must be ", shape, ", ", reason);
  }
}

inline void check_same_block(const char* name, Block block, const char* other_name, Block other) {
  if (block != other) {
    invalid(name, " has ", block, " blocks and ", other_name, " has ", other,
            " blocks, but they must be the same");
  }
}

/// Tile coordinates are 32-bit on GPUs, and a tile may hang over the edge.
constexpr i64 kLongestDimension = (i64{1} << 31) - 1024;

inline void check_product_sizes(const char* name, const Matrix& matrix, const char* other_name,
                                const Matrix& other) {
  if (std::max({matrix.rows, matrix.cols, other.rows, other.cols}) > kLongestDimension) {
    unsupported(name, " is ", matrix, " and ", other_name, " is ", other,
                ", but M, N and K are at most ", kLongestDimension);
  }
}

inline void check_amaxes(const char* name, const Matrix& matrix, i64 rows, i64 cols,
                         const char* reason) {
  if (matrix.dtype != DType::float32) invalid(name, " is ", matrix.dtype, ", but must be float32");
  check_size(name, matrix, rows, cols, reason);
}

}  // namespace fp8rt
