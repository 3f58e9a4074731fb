// Prefetching, spread through the products so that memory is read while arithmetic goes on.
#pragma once

#include "cpu/simd/vector.h"

namespace flash::cpu {
namespace {

// The blocks that a worker will need next. The last to be added is fetched first.
class Lookahead {
 public:
  // `reuse` is how many multiply-adds each element takes part in. The fewer, the faster the pace.
  explicit Lookahead(Index reuse) : interval_(24 * std::min<Index>(reuse, 128)) {}

  // Marks the blocks so far as ones that `clear` can be told to keep.
  void pin() { pinned_ = count_; }
  void clear(bool keep_pinned = false) {
    count_ = pinned_ = keep_pinned ? std::min(count_, pinned_) : 0;
  }

  void add(const Matrix& block) {
    if (block.col_stride != 1 || block.rows <= 0 || count_ == std::ssize(blocks_)) return;
    const Index size = size_of(block.dtype);
    const Index rows = block.row_stride == block.cols ? 1 : block.rows;
    blocks_[count_++] = {block.data, rows, (rows == 1 ? block.rows : 1) * block.cols * size,
                         block.row_stride * size, 0};
  }

  // The multiply-adds to do between steps. A burst of steps would stall on the cache's miss queue.
  Index interval() const { return count_ > 0 ? interval_ : INT32_MAX; }

  // Asks for the next few lines, into the second-level cache.
  FLASH_INLINE void step() {
    if (count_ == 0) return;
    Pending& block = blocks_[count_ - 1];
    FLASH_UNROLL for (Index at = 0; at < kStepBytes; at += kCacheLine) {
      __builtin_prefetch(block.row + std::min(block.done + at, block.row_bytes - 1), 0, 2);
    }
    if ((block.done += kStepBytes) < block.row_bytes) return;
    block.row += block.stride;
    block.done = 0;
    count_ -= --block.rows == 0;
  }

  FLASH_INLINE void advance(Index bytes) {
    for (owed_ += bytes; owed_ >= kStepBytes; owed_ -= kStepBytes) step();
  }

 private:
  static constexpr Index kStepBytes = 4 * kCacheLine;

  struct Pending {
    const char* row;
    Index rows, row_bytes, stride, done;
  };

  // Enough for two blocks of keys and values, in pages of 8.
  std::array<Pending, 112> blocks_;
  Index count_ = 0, pinned_ = 0, owed_ = 0, interval_;
};

}  // namespace
}  // namespace flash::cpu
