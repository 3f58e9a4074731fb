// A whole matrix product, for linear layers: attention's register tiles inside cache blocks.
//
// Half types widen while they are packed, so they run at float32's speed without a float32 copy.
#pragma once

#include "cpu/matmul/product.h"

namespace flash::cpu {
namespace {

template <class T>
class alignas(kCacheLine) BlockedProduct {
  static constexpr Index kPanelCols = kTileVectors * kLanes<T>;

 public:
  // Blocks that stay in the second-level cache, and smaller ones if those leave workers idle.
  static Extent choose_block(const Matmul& job, int workers) {
    const Index rows = job.out.rows, cols = job.out.cols, depth = job.left.cols;
    Index down = ceil_div(rows, 288), across = ceil_div(cols, 512);
    while (down * across % workers != 0 && down * across < 8 * workers) {
      if (cols / across > std::max(2 * rows / down, kPanelCols)) {
        ++across;
      } else if (rows / down > kCell) {
        ++down;
      } else {
        break;
      }
    }
    return {ceil_div(rows, down), round_up(ceil_div(cols, across), kPanelCols),
            round_up(ceil_div(depth, ceil_div(depth, 256)), kLanes<T>)};
  }

  BlockedProduct(const Matmul& job, Extent block)
      : job_(job),
        depth_(block.depth),
        in_place_(job.out.dtype == kDTypeOf<T> && job.out.cols % kLanes<T> == 0),
        lookahead_({job.out.dtype}, block.rows),
        left_(block.rows, block.depth),
        right_(block.depth * kPanelCols),
        bias_(1, block.cols),
        sums_(in_place_ ? 0 : block.rows, block.cols) {}

  void run(Range rows, Range cols) {
    const Matrix out = job_.out.block(rows, cols);
    const Rows<T> sums = in_place_ ? Rows<T>{out.row<T>(0), out.row_stride} : sums_;
    Rows<T> addend;
    if (job_.bias) {
      copy_rows<T>(job_.bias.block({0, 1}, cols), bias_);
      addend = {bias_.data, 0};
    }
    const Range all_depth{0, job_.left.cols};
    for (Index d = 0; d < all_depth.end; d += depth_, addend = sums) {
      const Range depth = all_depth.piece(d, depth_);
      const Scalars<T> left = stage_left(job_.left.block(rows, depth));
      for (Index j = 0; j < cols.size(); j += kPanelCols) {
        const Range panel = cols.piece(cols.begin + j, kPanelCols);
        const Rows<T> right{right_.data(), kPanelCols};
        pack(job_.right.block(depth, panel), right);
        lookahead_.clear();
        const Range next = cols.piece(panel.end, kPanelCols);
        const Matrix ahead = job_.right.block(depth, next);
        if (!next.empty()) lookahead_.add(ahead.row_stride == 1 ? ahead.transposed() : ahead);
        product<T>(left, right, {rows.size(), panel.size(), depth.size()},
                   Into<T>{sums, addend}.from(0, j), lookahead_);
      }
    }
    if (!in_place_) write_rows<T>(out, sums, Uniform<T>{1});
  }

 private:
  Scalars<T> stage_left(const Matrix& block) {
    // A transposed factor repays its packing only if many columns reuse it.
    if (block.dtype == kDTypeOf<T> && (block.col_stride == 1 || job_.out.cols <= 128)) {
      return {block.row<T>(0), block.row_stride, block.col_stride};
    }
    pack(block, left_);
    return as_is<T>(left_);
  }

  static void pack(const Matrix& from, Rows<T> to) {
    if (from.row_stride == 1) return copy_transposed<T>(from.transposed(), 1, to);
    copy_rows<T>(from, to);
  }

  const Matmul& job_;
  Index depth_;
  bool in_place_;
  Lookahead lookahead_;
  RowBuffer<T> left_;
  Scratch<T> right_;
  RowBuffer<T> bias_, sums_;
};

}  // namespace
}  // namespace flash::cpu
