#include "vulkan/launch/views.h"

#include "vulkan/launch/sums.h"

namespace flash::vulkan {

gpu::Divisor divisor(Index value) {
  const int shift = 31 + std::bit_width(std::uint64_t(value - 1));
  return {gpu::uint(value), gpu::uint(ceil_div(Index{1} << shift, value))};
}

Strided::Strided(const Operand& operand) {
  const Matrix& layout = operand.layout();
  data = layout.rows && layout.cols ? layout.data : nullptr;
  dtype = layout.dtype;
  rows = layout.rows;
  cols = layout.cols;
  view.row_stride = layout.row_stride;
  view.col_stride = layout.col_stride;
  if (operand.axes().size() > gpu::kAxes) {
    fail("on Vulkan, a tensor's strides may cut its leading dimensions into at most " +
         std::to_string(gpu::kAxes) + " runs: make it contiguous");
  }
  for (const auto& [heads_per_step, size, stride] : operand.axes())
    view.axes[view.axis_count++] = {divisor(heads_per_step), divisor(size), stride};
}

Index Strided::slices() const {
  Index count = 1;
  for (int a = 0; a < view.axis_count; ++a) count *= view.axes[a].size.value;
  return count;
}

Strided Strided::transposed() const {
  Strided other = *this;
  std::swap(other.rows, other.cols);
  std::swap(other.view.row_stride, other.view.col_stride);
  return other;
}

Strided Strided::by_slice() const {
  Strided other = *this;
  Index inner = 1;
  for (int a = 0; a < view.axis_count; inner *= view.axes[a++].size.value)
    other.view.axes[a].heads_per_step = divisor(inner);
  return other;
}

Strided Strided::dense_like(char* at, DType type, Index new_rows, Index new_cols) const {
  Strided other = *this;
  other.data = at;
  other.dtype = type;
  other.rows = new_rows;
  other.cols = other.view.row_stride = new_cols;
  other.view.col_stride = 1;
  Index stride = new_rows * new_cols;
  for (int a = 0; a < view.axis_count; stride *= view.axes[a++].size.value)
    other.view.axes[a].stride = stride;
  return other;
}

bool Strided::is_aligned(Index run) const {
  Index elements = cols | (rows > 1 ? view.row_stride : 0) | std::uintptr_t(data) / size_of(dtype);
  for (int a = 0; a < view.axis_count; ++a) elements |= view.axes[a].stride;
  return view.col_stride == 1 && elements % run == 0;
}

gpu::View Strided::at(VkDeviceAddress address) const {
  gpu::View placed = view;
  placed.address = address;
  return placed;
}

// The copy's rows are padded with zeros to whole pieces, and to at least one.
Aligned::Aligned(Device& device, const Strided& given, bool may_be_far) : Strided(given) {
  const Index piece = gpu::pieceOf(int(dtype));
  if (rows == 0 || (cols > 0 && is_aligned(piece) && (may_be_far || !is_far()))) return;
  const Index padded = round_up(std::max<Index>(cols, 1), piece);
  copy_.emplace(device, slices() * rows * padded * size_of(dtype));
  Strided::operator=(dense_like(copy_->data(), dtype, rows, padded));
  copy_padded(device, given.by_slice(), by_slice());
}

gpu::DropoutArgs describe(const Dropout& dropout, Compute compute, VkDeviceAddress seeds) {
  const std::int64_t seed = dropout ? *dropout.seed.at(0).row<std::int64_t>(0) : 0;
  return {seed,
          seeds,
          number(compute, dropout.gain()),
          gpu::uint(dropout.heads_per_seed),
          dropout.bits(0).threshold(),
          int(dropout.first_row),
          int(dropout.first_column)};
}

}  // namespace flash::vulkan
