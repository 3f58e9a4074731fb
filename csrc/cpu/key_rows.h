// One head's keys or values, a block at a time.
#pragma once

#include <cstring>

#include "core/problem.h"
#include "cpu/scratch.h"

namespace flash::cpu {
namespace {

class KeyRows {
 public:
  KeyRows(const Operand& operand, const Pages& pages, Index capacity)
      : operand_(operand),
        pages_(pages),
        joined_(pages ? capacity * operand.layout().cols * size_of(operand.layout().dtype) : 0) {}

  void start_head(Index head) { opened_ = all_ = operand_.at(head); }
  const Matrix& all() const { return all_; }

  // The rows of these keys. Only those that lie in several places of a paged cache are copied.
  const Matrix& open(Range keys) {
    if (!pages_) return opened_ = all_.block(keys);
    opened_ = {joined_.data(), all_.dtype, keys.size(), all_.cols, all_.cols, 1};
    pages_.for_each_run(keys, [&](Range run, Index before) {
      if (run.size() == keys.size()) return void(opened_ = all_.block(run));
      for (Index i = run.begin; i < run.end; ++i) join(i, before++);
    });
    return opened_;
  }

  // Some of them, counted from the first.
  Matrix opened(Range rows) const { return opened_.block(rows); }

 private:
  void join(Index from, Index to) {
    const Index size = size_of(all_.dtype), run = all_.col_stride == 1 ? all_.cols : 1;
    for (Index d = 0; d < all_.cols; d += run) {
      std::memcpy(opened_.block({to, to + 1}, {d, d + run}).data,
                  all_.block({from, from + 1}, {d, d + run}).data, run * size);
    }
  }

  const Operand& operand_;
  const Pages& pages_;
  Scratch<char> joined_;
  Matrix all_, opened_;
};

}  // namespace
}  // namespace flash::cpu
