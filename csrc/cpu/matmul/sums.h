// Rows in which products are summed.
#pragma once

#include "cpu/matmul/product.h"

namespace flash::cpu {
namespace {

// They start as zeros, without being cleared: the first product to reach a row overwrites it.
template <class T>
class Sums {
 public:
  Sums() = default;
  Sums(Rows<T> rows, Index width) : rows_(rows), width_(width) {}

  // Where to add a product that has these rows. `decay` first scales what they hold.
  Into<T> at(Range rows, const T* decay = nullptr) {
    const bool fresh = rows.begin >= written_;
    clear_up_to(fresh ? rows.begin : rows.end);
    if (!fresh) return add_to(rows_.from(rows.begin), decay);
    written_ = rows.end;
    return overwrite(rows_.from(rows.begin));
  }

  // The first `count` rows, for reading.
  Rows<T> total(Index count) {
    clear_up_to(count);
    return rows_;
  }

 private:
  void clear_up_to(Index end) {
    for (; written_ < end; ++written_) {
      for (Index j = 0; j < width_; j += kLanes<T>) store(rows_[written_] + j, Vec<T>{});
    }
  }

  Rows<T> rows_;
  Index width_ = 0, written_ = 0;
};

}  // namespace
}  // namespace flash::cpu
