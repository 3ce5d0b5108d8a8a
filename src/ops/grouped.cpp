// Quantizing and multiplying stacks and grouped rows.
#include "ops/grouped.hpp"

namespace fp8rt::ops {
namespace {

void check_offsets(const char* name, const Matrix& offsets) {
  if (offsets.dtype != DType::int32) invalid(name, " is ", offsets.dtype, ", but must be int32");
  if (offsets.rows != 1 || offsets.cols == 0 || !offsets.has_contiguous_rows()) {
    invalid(name, " is ", offsets, " with a col_stride of ", offsets.col_stride,
            ", but must be one contiguous row, with a value for each of at least one group");
  }
}

void check_padded_shape(const char* name, const Quantized& padded, i64 features,
                        const Groups& groups) {
  check_fp8(name, padded.codes);
  check_grouped_block(name, padded.block);
  if (padded.codes.rows != features || padded.codes.cols != groups.padded_rows()) {
    invalid(name, " is ", padded.codes, ", but the padded transpose of ", groups.rows, " rows in ",
            groups.count, " groups is ", features, 'x', groups.padded_rows(),
            ", with 128 * (T / 128 + G) columns");
  }
  if (padded.block == kRowBlock && padded.scale_groups() != groups.count) {
    invalid(name, " has a scales_groups of ", padded.scale_groups(),
            ", but under row blocks a padded transpose has one for each of the ", groups.count,
            " groups");
  }
}

/// Turns a row for each group into a stack of rows.
Matrix stack_of_rows(const Matrix& matrix) {
  Matrix stack = matrix.row_range(0, 1);
  stack.matrices = matrix.rows;
  stack.matrix_stride = matrix.rows > 1 ? matrix.row_stride : 0;
  return stack;
}

void check_serves_each(const char* name, const Matrix& operand, i64 count, const char* what) {
  if (operand.is_stack() && operand.matrices != count) {
    invalid(name, " is ", operand, ", but must be one matrix, or one for each of ", count, what);
  }
}

/// The largest T whose padded transpose has so many columns.
i64 most_rows_within(i64 padded_rows, i64 groups) {
  return std::max<i64>((padded_rows / Groups::kSlot - groups + 1) * Groups::kSlot - 1, 0);
}

void add_stack_quantizing(Call& call, const QuantizeStack& stack) {
  const auto is_mx = [](const auto& out) { return out && out->block.is_mx(); };
  if (std::ranges::none_of(stack.outs, is_mx)) {
    call.add(stack);
    return;
  }
  for (i64 i = 0; i < stack.x.matrices; ++i) {
    const auto part = [i](const auto& out) { return out ? std::optional(out->matrix(i)) : out; };
    call.add(Quantize{stack.scaler, stack.x.matrix(i), {part(stack.outs[0]), part(stack.outs[1])}});
  }
}

/// Checks and declares a and b.
GroupedMatmul use_factors(Call& call, const Tensor& a, const Tensor& b, const Matrix& out,
                          const MatmulGrouping& grouping) {
  GroupedMatmul step{.product = {.a = a.quantized(), .b = b.quantized().transposed()}};
  const Matmul& product = step.product;
  check_not_mx("a", product.a.block);
  check_not_mx("b", b.quantized().block);
  if (grouping.total_rows != 0 && !grouping.ragged_k) invalid("total_rows is set without ragged_k");
  if (grouping.keep_unused_rows && (grouping.ends == nullptr || grouping.ragged_k)) {
    invalid("keep_unused_rows is set, but only a matmul over ragged rows has such rows");
  }
  if (grouping.ragged_k) {
    if (grouping.ends == nullptr) invalid("ragged_k is set, but ends is NULL");
    if (!is_fp8(a.dtype())) unsupported("a is ", a.dtype(), ", but over ragged K it must be FP8");
    step.ragged = Ragged::k;
    const i64 most = most_rows_within(product.k(), grouping.ends->matrix().cols);
    step.groups = use_groups(call, grouping, grouping.total_rows != 0 ? grouping.total_rows : most);
    use_padded_transpose(call, "a", a, product.m(), step.groups, Access::read);
    use_padded_transpose(call, "b's transpose", b.transposed(), product.n(), step.groups,
                         Access::read);
    return step;
  }
  if (grouping.is_set()) {
    step.ragged = Ragged::rows;
    step.groups = use_groups(call, grouping, product.m());
    check_grouped_block("a", product.a.block);
    call.use("a", a, Access::read);
  } else {
    step.groups.count = std::max({a.matrix().matrices, b.matrix().matrices, out.matrices});
    check_serves_each("a", a.matrix(), step.groups.count, " products");
    call.use("a", a, Access::read, Form::stack);
  }
  check_serves_each("b", b.matrix(), step.groups.count, " products");
  call.use("b", b, Access::read, Form::stack);
  return step;
}

}  // namespace

Groups checked_groups(i64 count, i64 rows, i64 expected_rows) {
  if (rows < 0) invalid("total_rows is ", rows, ", but cannot be negative");
  if (expected_rows < 0) invalid("expected_rows is ", expected_rows, ", but cannot be negative");
  const Groups groups{.count = count,
                      .rows = rows,
                      .expected_rows = expected_rows != 0 ? std::min(expected_rows, rows) : rows};
  if (rows > kLongestDimension || groups.padded_rows() > kLongestDimension) {
    unsupported("there are ", rows, " rows in ", count, " groups, but T + 128 * G is at most ",
                kLongestDimension);
  }
  return groups;
}

Groups groups_of(const Grouping& grouping, i64 rows) {
  if (grouping.ends == nullptr) {
    invalid(grouping.counts != nullptr ? "counts" : "expected_rows", " is set, but ends is NULL");
  }
  check_offsets("ends", grouping.ends->matrix());
  return checked_groups(grouping.ends->matrix().cols, rows, grouping.expected_rows);
}

Groups use_groups(Call& call, const Grouping& grouping, i64 rows) {
  Groups groups = groups_of(grouping, rows);
  call.use("ends", *grouping.ends, Access::read);
  groups.ends = grouping.ends->matrix().address;
  if (grouping.counts != nullptr) {
    const Matrix& counts = grouping.counts->matrix();
    check_offsets("counts", counts);
    check_size("counts", counts, 1, groups.count, "as ends is");
    call.use("counts", *grouping.counts, Access::read);
    groups.counts = counts.address;
  }
  return groups;
}

void check_not_mx(const char* name, Block block) {
  if (!block.is_mx()) return;
  unsupported(name, " has ", block, " blocks, but groups, batches and experts take no MXFP8; ",
              "multiply one matrix at a time, or quantize with 128-wide blocks");
}

void check_not_mx(LayerRecipe recipe) {
  if (recipe != LayerRecipe::mx) return;
  unsupported("the recipe is mx, but groups and experts take no MXFP8; use the block recipe");
}

void check_grouped_block(const char* name, Block block) {
  check_not_mx(name, block);
  if (block.is_tensor() || block.down == 1) return;
  unsupported(name, " has ", block, " blocks, but grouped rows take tensor, row or 1x128 blocks");
}

Quantized padded_transpose(DType format, Block block, i64 features, const Groups& groups) {
  const Quantized layout = padded_quantized(format, features, groups.padded_rows(), block);
  return block == kRowBlock ? with_scale_groups(layout, groups.count) : layout;
}

Quantized use_padded_transpose(Call& call, const char* name, const Tensor& tensor, i64 features,
                               const Groups& groups, Access access) {
  check_padded_shape(name, tensor.quantized(), features, groups);
  call.use(name, tensor, access, Form::padded);
  return tensor.quantized().transposed();
}

Matrix use_row_for_each_group(Call& call, const char* name, const Tensor& tensor, i64 groups,
                              i64 cols, Access access) {
  check_real(name, tensor.matrix());
  check_size(name, tensor.matrix(), groups, cols, "with a row for each group");
  call.use(name, tensor, access);
  return tensor.matrix();
}

void grouped_quantize(const Scaler& scaler, const Tensor& x, const QuantizeArguments& arguments,
                      const Grouping& grouping, const Run& run) {
  Call call("quantize", x.context(), run);
  const Matrix& source = x.matrix();
  check_real("x", source);
  if (arguments.amax != nullptr || arguments.amax_transposed != nullptr ||
      !arguments.config.empty()) {
    unsupported("an amax or config is set, but a stack or grouped rows take neither");
  }
  call.use("x", x, Access::read, grouping.is_set() ? Form::matrix : Form::stack);
  const ScalerView view = call.use("the scaler", scaler);
  const Tensor* out = arguments.out;
  const Tensor* transposed = arguments.out_transposed;
  if (out != nullptr && transposed != nullptr) {
    check_same_block("out", out->quantized().block, "out_transposed",
                     transposed->quantized().block);
  }
  const bool has_work =
      out != nullptr || transposed != nullptr || view.recipe.scaling == Scaling::delayed;
  std::array<std::optional<Quantized>, 2> outs;
  if (out != nullptr) outs[0] = use_output(call, scaler, "out", *out, source, "the shape of x");
  if (grouping.is_set()) {
    const Groups groups = use_groups(call, grouping, source.rows);
    if (out != nullptr) check_grouped_block("out", outs[0]->block);
    if (transposed != nullptr) {
      check_scaler_serves(scaler, "out_transposed", transposed->quantized());
      outs[1] = use_padded_transpose(call, "out_transposed", *transposed, source.cols, groups,
                                     Access::write);
    }
    if (has_work) call.add(QuantizeGroups{view, source, groups, {}, outs});
  } else {
    if (transposed != nullptr) {
      outs[1] = use_output(call, scaler, "out_transposed", *transposed, source.transposed(),
                           "the shape of x transposed")
                    .transposed();
    }
    if (has_work) add_stack_quantizing(call, {view, source, outs});
  }
  call.submit();
}

void grouped_matmul(const Tensor& a, const Tensor& b, const Tensor& out,
                    const MatmulOptions& options, const MatmulGrouping& grouping, const Run& run) {
  Call call("matmul", a.context(), run);
  check_matmul(a.quantized(), b.quantized(), out.quantized(), options);
  if (options.residual != nullptr || options.alpha != 1 || options.beta != 1 ||
      options.activation) {
    unsupported("residual, alpha, beta or activation is set, but a grouped or batched matmul ",
                "takes only bias and accumulate");
  }
  GroupedMatmul step = use_factors(call, a, b, out.matrix(), grouping);
  Matmul& product = step.product;
  product.out = out.matrix();
  product.accumulate = options.accumulate;
  product.fast_accum = options.fast_accum;
  product.config = options.config;
  product.batch_is_k = step.ragged == Ragged::k;
  const bool has_ragged_rows = step.ragged == Ragged::rows;
  step.zeroes_unused_rows = has_ragged_rows && !options.accumulate && !grouping.keep_unused_rows;
  const i64 count = step.groups.count;
  if (options.bias != nullptr) {
    if (step.ragged == Ragged::k) unsupported("bias is set, but a matmul over ragged K takes none");
    const i64 rows = options.bias->matrix().rows == 1 ? 1 : count;
    product.bias = stack_of_rows(
        use_row_for_each_group(call, "bias", *options.bias, rows, product.n(), Access::read));
  }
  const Matrix shape{
      .rows = product.m(), .cols = product.n(), .matrices = has_ragged_rows ? 1 : count};
  check_shape_is("out", product.out, shape, "a's rows by b's columns");
  call.use("out", out, Access::write, Form::stack);

  if (options.out_scaler == nullptr) {
    if (!shape.empty()) call.add(std::move(step));
    call.submit();
    return;
  }
  if (grouping.keep_unused_rows) unsupported("keep_unused_rows is set, but out is FP8");
  if (has_ragged_rows) check_grouped_block("out", out.quantized().block);
  const ScalerView scaler = call.use("out_scaler", *options.out_scaler);
  Matrix exact = padded_matrix(DType::float32, shape.rows, shape.cols).stacked(shape.matrices);
  exact.address = call.scratch().take(allocation_bytes(exact));
  product.out = exact;
  if (!shape.empty()) call.add(std::move(step));
  if (exact.is_stack()) {
    add_stack_quantizing(call, {scaler, exact, {out.quantized()}});
  } else {
    call.add(Quantize{scaler, exact, {out.quantized()}});
  }
  call.submit();
}

// ---- GroupedPass

Matrix GroupedPass::take(Matrix layout) {
  layout.address = scratch_ + taken_;
  taken_ += round_up(allocation_bytes(layout), Backend::kAlignment);
  most_ = std::max(most_, taken_);
  return layout;
}

Matrix GroupedPass::take_rows(DType dtype, i64 cols) {
  return take(padded_matrix(dtype, groups_.rows, cols));
}

Quantized GroupedPass::take_rows(const LayerOperand& operand, i64 cols) {
  return take(padded_quantized(operand.format(), groups_.rows, cols, operand.block));
}

Quantized GroupedPass::take_padded(const LayerOperand& operand, i64 cols) {
  return take(padded_transpose(operand.format(), operand.block, cols, groups_)).transposed();
}

Routing GroupedPass::route(const Matrix& ids) {
  const auto take_indices = [&](i64 count) {
    return take(Matrix::dense(0, DType::int32, 1, count)).address;
  };
  groups_.ends = take_indices(groups_.count);
  const Routing routing{ids.rows, ids.cols, take_indices(groups_.rows), take_indices(groups_.rows)};
  add(Route{ids, routing, groups_});
  return routing;
}

Quantized GroupedPass::quantize_stack(const LayerOperand& operand, const Quantized& stack,
                                      const std::optional<Quantized>& also) {
  const Matrix& x = stack.codes;
  if (is_fp8(x.dtype)) return stack;
  const Quantized out =
      take(padded_quantized(operand.format(), x.rows, x.cols, operand.block).stacked(x.matrices));
  add(QuantizeStack{operand.scaler, x, {out, also}});
  return out;
}

Quantized GroupedPass::quantize_transposed_stack(const LayerOperand& operand,
                                                 const Quantized& stack) {
  const Matrix& x = stack.codes;
  if (is_fp8(x.dtype)) return stack.transposed();
  const Quantized out =
      take(padded_quantized(operand.format(), x.cols, x.rows, operand.block).stacked(x.matrices));
  add(QuantizeStack{operand.scaler, x, {std::nullopt, out.transposed()}});
  return out;
}

Quantized GroupedPass::fold_weight_scales(const LayerOperand& gradient, const Matrix& values,
                                          const std::optional<Routing>& routing,
                                          Quantized& weight) {
  const Matrix factors = take(Matrix::dense(0, DType::float32, groups_.count, values.cols));
  const auto codes = weight.codes.transposed().folded();
  const auto scales = weight.scales.transposed().folded();
  if (codes && scales) {
    add(LiveScales{Quantized{*codes, *scales, kRowBlock}.transposed(),
                   Matrix::dense(factors.address, DType::float32, 1, factors.elements())});
  } else {
    for (i64 g = 0; g < groups_.count; ++g) {
      add(LiveScales{weight.matrix(g), factors.row_range(g, 1)});
    }
  }
  const Matrix folded = take_rows(DType::float32, values.cols);
  add(ScaleGroups{values, groups_, routing, factors, folded});
  const Quantized out = take_rows(gradient, values.cols);
  add(QuantizeGroups{{gradient.scaler.recipe.made_dynamic()}, folded, groups_, {}, {out}});

  weight.block = {};
  weight.scales = take(Matrix::dense(0, DType::float32, 1, 1));
  add(Fill{weight.scales.address, 1, 1});
  return out;
}

void GroupedPass::multiply_rows(Matmul product, bool zeroes_unused_rows) {
  if (product.out.empty()) return;
  if (product.bias) product.bias = stack_of_rows(*product.bias);
  add(GroupedMatmul{std::move(product), groups_, Ragged::rows, zeroes_unused_rows});
}

void GroupedPass::multiply_padded(const Quantized& a, const Quantized& b, const Matrix& out,
                                  bool accumulate) {
  if (out.empty()) return;
  add(GroupedMatmul{{.a = a.transposed(),
                     .b = b.transposed(),
                     .out = out,
                     .accumulate = accumulate,
                     .batch_is_k = true},
                    groups_,
                    Ragged::k});
}

}  // namespace fp8rt::ops
