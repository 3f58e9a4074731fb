// A linear layer's product for a few tokens, which reads each weight once, where it lies.
#pragma once

#include "cpu/matmul/dots.h"

namespace flash::cpu {
namespace {

// For a `Matmul` that `has_few_rows`. Its interface is that of BlockedProduct.
template <class T>
class FewRowsProduct {
  static constexpr Index kCols = 64;

 public:
  static Extent choose_block(const Matmul& job, int workers) {
    return {job.out.rows, round_up(ceil_div(job.out.cols, 2 * workers), kCell), job.left.cols};
  }

  FewRowsProduct(const Matmul& job, Extent block)
      : job_(job),
        left_(block.rows, block.depth),
        tile_(kCols, block.rows),
        sums_(block.rows, kCols),
        bias_(1, kCols) {
    copy_rows<T>(job.left, left_);
  }

  void run(Range rows, Range cols) {
    const Matrix weights = job_.right.transposed();
    for (Index j = cols.begin; j < cols.end; j += kCols) {
      const Range some = cols.piece(j, kCols);
      lookahead_.clear();
      lookahead_.add(weights.block(cols.piece(some.end, kCols)));
      with_number_type<T>(weights.dtype, [&]<class Stored>() {
        dots<T>(Rows<Stored>{weights.row<Stored>(j), weights.row_stride}, left_,
                {some.size(), rows.size(), weights.cols}, tile_, lookahead_);
      });
      copy_transposed<T>(tile_.matrix(some.size(), rows.size()), 1, sums_);
      if (job_.bias) copy_rows<T>(job_.bias.block({0, 1}, some), bias_);
      write_rows<T>(job_.out.block(rows, some), sums_, Uniform<T>{1},
                    job_.bias ? Rows<T>{bias_.data, 0}.matrix(rows.size(), some.size()) : Matrix{});
    }
  }

 private:
  const Matmul& job_;
  Lookahead lookahead_{1};
  RowBuffer<T> left_, tile_, sums_, bias_;
};

}  // namespace
}  // namespace flash::cpu
