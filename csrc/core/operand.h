// A tensor seen as one matrix per head.
#pragma once

#include <span>

#include "core/matrix.h"
#include "core/small_vector.h"

namespace flash {

// A "head" is a position in the result's leading dimensions, counted in row-major order. Each
// leading size of an operand divides the result's, and consecutive positions share an entry: size 1
// is broadcasting, and any other divisor is grouped heads. The operand's own matrices are "slices".
class Operand {
 public:
  struct Axis {
    Index heads_per_step, size, stride;

    // There are fewer than 2^31 heads. Dividing is slow, the more so in 64 bits.
    Index position(std::uint32_t head) const {
      if (heads_per_step > 1) head /= std::uint32_t(heads_per_step);
      return head < size ? head : head % std::uint32_t(size);
    }
    bool continues_in(const Axis& outer) const {
      return outer.heads_per_step == heads_per_step * size && outer.stride == stride * size;
    }
  };

  using Axes = SmallVector<Axis, 2>;

  Operand() = default;
  // The same matrix for every head.
  explicit Operand(Matrix only) : first_(only) {}

  Operand(Matrix first, std::span<const Index> sizes, std::span<const Index> strides,
          std::span<const Index> result_sizes)
      : first_(first) {
    Index heads = 1;
    for (Index d = std::ssize(result_sizes) - 1; d >= 0; heads *= result_sizes[d--]) {
      if (sizes[d] <= 1 || strides[d] == 0 || result_sizes[d] == 0) continue;
      const Axis axis{heads * (result_sizes[d] / sizes[d]), sizes[d], strides[d]};
      if (!axes_.empty() && axes_.back().continues_in(axis)) {
        axes_.back().size *= axis.size;
      } else {
        axes_.push_back(axis);
      }
      slices_ *= axis.size;
    }
  }

  explicit operator bool() const { return bool(first_); }
  // The shape, strides and type that all slices have.
  const Matrix& layout() const { return first_; }
  Index slices() const { return slices_; }
  const Axes& axes() const { return axes_; }

  [[gnu::always_inline]] Matrix at(Index head) const {
    Index offset = 0;
    for (const Axis& axis : axes_) offset += axis.position(head) * axis.stride;
    return moved(offset);
  }

  Index slice_of(Index head) const {
    Index slice = 0, inner = 1;
    for (const Axis& axis : axes_) {
      slice += axis.position(head) * inner;
      inner *= axis.size;
    }
    return slice;
  }

  Matrix slice(Index index) const {
    Index offset = 0;
    for (const Axis& axis : axes_) {
      offset += index % axis.size * axis.stride;
      index /= axis.size;
    }
    return moved(offset);
  }

  // How many consecutive heads, out of `all`, share a slice.
  Index run_of_heads(Index all) const { return axes_.empty() ? all : axes_[0].heads_per_step; }

  // Whether the slices of every `group` consecutive heads lie one stride apart, which may be 0.
  bool is_strided_over(Index group) const {
    return std::ranges::all_of(axes_, [group](const Axis& axis) {
      return (axis.heads_per_step == 1 ? axis.size : axis.heads_per_step) % group == 0;
    });
  }

  // Makes one head of every `group`. With `stack`, their single rows become its rows.
  void merge_heads(Index group, bool stack) {
    if (stack) first_.rows = group;
    for (Axis& axis : axes_) {
      if (axis.heads_per_step > 1) {
        axis.heads_per_step /= group;
      } else {
        first_.row_stride = axis.stride;
        axis = {1, axis.size / group, axis.stride * group};
        slices_ /= group;
      }
    }
  }

 private:
  Matrix moved(Index elements) const {
    Matrix matrix = first_;
    matrix.data += elements * size_of(matrix.dtype);
    return matrix;
  }

  Matrix first_;
  Axes axes_;  // innermost first
  Index slices_ = 1;
};

}  // namespace flash
