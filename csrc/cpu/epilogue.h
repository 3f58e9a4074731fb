// Activation, dropout and residual in one pass over memory, and their backward.
#pragma once

#include "cpu/dropout.h"
#include "cpu/matmul/pack.h"
#include "cpu/simd/gelu.h"

namespace flash::cpu {
namespace {

template <class T>
class EpilogueKernel {
 public:
  explicit EpilogueKernel(const Epilogue& job)
      : job_(job), bits_(job.dropout.bits(0)), columns_(job.draws_bits() ? job.out.cols : 0) {
    if (job.draws_bits()) columns_.compute(bits_, {0, job.out.cols});
  }

  void run(Range rows, Range cols) const {
    with_number_type<T>(job_.out.dtype, [&]<class Stored>() {
      job_.backward ? run_as<Stored, true>(rows, cols) : run_as<Stored, false>(rows, cols);
    });
  }

 private:
  template <class Stored, bool kBackward>
  void run_as(Range rows, Range cols) const {
    using enum Activation;
    if (job_.activation == kRelu) return run_with<Stored, kRelu, kBackward>(rows, cols);
    if (job_.activation == kGelu) return run_with<Stored, kGelu, kBackward>(rows, cols);
    run_with<Stored, kNone, false>(rows, cols);
  }

  template <class Stored, Activation kActivation, bool kBackward>
  void run_with(Range rows, Range cols) const {
    const std::uint32_t* column_keys = job_.draws_bits() ? columns_.from(cols.begin) : nullptr;
    const T gain = job_.dropout.gain();
    const std::int32_t threshold = bits_.threshold();
    for (Index out_row = rows.begin; out_row < rows.end; ++out_row) {
      const Index i = job_.source_rows.empty() ? out_row : job_.source_rows[out_row];
      const auto row_of = [&](const Matrix& m) {
        return m ? m.row<Stored>(i) + cols.begin : nullptr;
      };
      const Stored *input = row_of(job_.input), *residual = row_of(job_.residual);
      const Stored* saved = row_of(job_.saved);
      Stored* out = job_.out.row<Stored>(out_row) + cols.begin;
      std::uint32_t row_key = i;
      if (column_keys) bits_.key_row(row_key);

      for_each_vector<T>(cols.size(), 1, [=](Index j, Index count, Index) FLASH_LAMBDA {
        Vec<T> v = load_as<T>(input + j, count);
        if constexpr (kActivation != Activation::kNone) {
          const Vec<T> x = kBackward ? load_as<T>(saved + j, count) : v;
          if constexpr (kActivation == Activation::kRelu) {
            v = x <= 0 ? Vec<T>{} : v;
          } else {
            const Normal<T> normal(x);
            v *= kBackward ? normal.cdf + x * normal.density : normal.cdf;
          }
        }
        v *= gain;
        if (column_keys) {
          Keys<T> keys;
          std::memcpy(&keys, column_keys + j, sizeof keys);
          v = dropped<T>(keys ^ row_key, threshold) ? Vec<T>{} : v;
        }
        if (residual) v += load_as<T>(residual + j, count);
        store_as<T>(out + j, v, count);
      });
    }
  }

  const Epilogue& job_;
  DropoutBits bits_;
  ColumnKeys columns_;
};

template <class T>
void epilogue(const Epilogue& job, const Threads& threads) {
  const EpilogueKernel<T> kernel(job);
  const Range rows{0, job.out.rows};
  const int workers = threads.useful_for(4.0 * rows.size() * job.out.cols);
  const Index share = ceil_div(rows.size(), workers);
  threads.run(workers, [&](int w) { kernel.run(rows.piece(w * share, share), {0, job.out.cols}); });
}

}  // namespace
}  // namespace flash::cpu
