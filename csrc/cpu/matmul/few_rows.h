// A linear layer's product for a few tokens, which reads each weight once, where it lies.
#pragma once

#include "cpu/matmul/dots.h"

namespace flash::cpu {
namespace {

// A model reads many such weights between two uses of these.
inline Traffic traffic_of(const Matmul& job) {
  constexpr double kLayers = 16;
  return {job.out.dtype, kLayers * job.right.rows * job.right.cols * size_of(job.right.dtype)};
}

// These two are for a `Matmul` that `has_few_rows`. Their interface is that of BlockedProduct.

// The weights' consecutive elements lie along the sum, as in nn.Linear.
template <class T>
class FewRowsAlongSum {
  static constexpr Index kCols = 32;

 public:
  static Extent choose_block(const Matmul& job, int workers) {
    return {job.out.rows, round_up(ceil_div(job.out.cols, 2 * workers), kCell), job.left.cols};
  }

  FewRowsAlongSum(const Matmul& job, Extent block)
      : job_(job),
        left_(block.rows, block.depth),
        tile_(kCols, block.rows),
        sums_(block.rows, kCols),
        bias_(1, kCols) {
    copy_rows<T>(job.left, left_);
  }

  void run(Range rows, Range cols) {
    const Matrix weights = job_.right.transposed();
    // Fetching runs ahead by as many weights as are read together, or else between two passes.
    const Index row_bytes = weights.cols * size_of(weights.dtype);
    const Index lead = is_one_pass<T>(rows.size()) ? 4 + 4096 / row_bytes : kCols;
    lookahead_.clear();
    lookahead_.add(weights.block(cols.piece(cols.begin + lead, cols.size())));
    for (Index j = cols.begin; j < cols.end; j += kCols) {
      const Range some = cols.piece(j, kCols);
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
  Lookahead lookahead_{traffic_of(job_), job_.out.rows};
  RowBuffer<T> left_, tile_, sums_, bias_;
};

// They lie across the sum. A few of their rows at a time are read from end to end.
template <class T>
class FewRowsAcrossSum {
  static constexpr Index kMostCols = 4096, kDepth = 16;

 public:
  static Extent choose_block(const Matmul& job, int workers) {
    const Index cols = std::min(ceil_div(job.out.cols, workers), kMostCols);
    return {job.out.rows, round_up(cols, kBusyAccumulators * kLanes<T>), job.left.cols};
  }

  FewRowsAcrossSum(const Matmul& job, Extent block)
      : job_(job),
        left_(block.rows, block.depth),
        edge_(kDepth, kLanes<T>),
        sums_(block.rows, block.cols) {
    copy_rows<T>(job.left, left_);
  }

  void run(Range rows, Range cols) {
    sums_.clear(rows.size());
    for (Index i = 0; job_.bias && i < rows.size(); ++i)
      copy_rows<T>(job_.bias.block({0, 1}, cols), sums_.from(i));
    const Index whole = cols.size() / kLanes<T> * kLanes<T>;
    const Range all_depth{0, job_.left.cols};
    for (Index d = 0; d < all_depth.end; d += kDepth) {
      const Matrix weights = job_.right.block(all_depth.piece(d, kDepth), cols);
      const Scalars<T> left = as_is(left_.from(0, d));
      lookahead_.clear();
      lookahead_.add(job_.right.block(all_depth.piece(d + weights.rows, kDepth), cols));
      with_number_type<T>(weights.dtype, [&]<class Stored>() {
        product<T>(left, Rows<Stored>{weights.row<Stored>(0), weights.row_stride},
                   {rows.size(), whole, weights.rows}, add_to<T>(sums_), lookahead_);
      });
      if (whole == cols.size()) continue;
      copy_rows<T>(weights.block({0, weights.rows}, {whole, cols.size()}), edge_);
      product<T>(left, edge_, {rows.size(), kLanes<T>, weights.rows}, add_to(sums_.from(0, whole)),
                 lookahead_);
    }
    write_rows<T>(job_.out.block(rows, cols), sums_, Uniform<T>{1});
  }

 private:
  const Matmul& job_;
  Lookahead lookahead_{traffic_of(job_), job_.out.rows};
  RowBuffer<T> left_, edge_, sums_;
};

}  // namespace
}  // namespace flash::cpu
