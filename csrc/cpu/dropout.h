// Dropout decisions, a vector at a time.
#pragma once

#include "cpu/simd/vector.h"

namespace flash::cpu {
namespace {

// One 32-bit word per lane of Vec<T>.
template <class T>
using Keys = Pack<std::uint32_t, kLanes<T>>;

// All ones in the lanes whose elements are dropped. `keys` is row key ^ column key.
template <class T>
FLASH_INLINE Vec<IntOf<T>> dropped(Keys<T> keys, std::int32_t threshold) {
  DropoutBits::draw(keys);
  const auto bits = Pack<std::int32_t, kLanes<T>>(keys);
  return __builtin_convertvector(bits, Vec<IntOf<T>>) < threshold;
}

// The keys of a run of columns, computed once for the many rows that meet them.
class ColumnKeys {
 public:
  explicit ColumnKeys(Index capacity) : keys_(round_up(capacity, kLanes<std::uint32_t>)) {}

  void compute(const DropoutBits& bits, Range columns) {
    first_ = columns.begin;
    for (Index j = 0; j < columns.size(); j += kLanes<std::uint32_t>) {
      Words keys = iota<std::uint32_t, kLanes<std::uint32_t>>() + std::uint32_t(first_ + j);
      bits.key_column(keys);
      store(keys_.data() + j, keys);
    }
  }

  const std::uint32_t* from(Index column) const { return keys_.data() + (column - first_); }

 private:
  Scratch<std::uint32_t> keys_;
  Index first_ = 0;
};

// The two policies of a loop over a tile's keys, for one vector of queries. `keep(j, v)` is v with
// the elements zeroed that are dropped at the tile's key j.
template <class T>
struct KeepAll {
  KeepAll lanes_from(Index) const { return *this; }
  FLASH_INLINE Vec<T> operator()(Index, Vec<T> v) const { return v; }
};

template <class T>
struct KeepSome {
  DropoutBits bits;
  Index first_query;
  const std::uint32_t* columns;
  Keys<T> rows{};

  FLASH_INLINE KeepSome lanes_from(Index query) const {
    KeepSome lanes = *this;
    lanes.rows = iota<std::uint32_t, kLanes<T>>() + std::uint32_t(first_query + query);
    bits.key_row(lanes.rows);
    return lanes;
  }
  FLASH_INLINE Vec<T> operator()(Index key, Vec<T> v) const {
    return dropped<T>(rows ^ columns[key], bits.threshold()) ? Vec<T>{} : v;
  }
};

// The dropout of one head's attention weights.
template <class T>
class WeightDropout {
 public:
  WeightDropout(const Dropout& dropout, Index key_capacity)
      : dropout_(dropout), columns_(dropout ? key_capacity : 0) {}

  void start_head(Index head) { bits_ = dropout_.bits(head); }
  void start_keys(Range keys) {
    if (dropout_) columns_.compute(bits_, keys.shifted(dropout_.first_column));
  }

  // Calls `body` with the tile's policy.
  template <class Body>
  FLASH_INLINE void with_policy(const Tile& tile, Body body) const {
    if (!dropout_) return body(KeepAll<T>{});
    body(KeepSome<T>{bits_, dropout_.first_row + tile.queries.begin,
                     columns_.from(dropout_.first_column + tile.keys.begin)});
  }

 private:
  const Dropout& dropout_;
  DropoutBits bits_;
  ColumnKeys columns_;
};

}  // namespace
}  // namespace flash::cpu
