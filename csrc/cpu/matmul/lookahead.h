// Prefetching, spread through the products so that memory is read while arithmetic goes on.
#pragma once

#include "cpu/simd/vector.h"

namespace flash::cpu {
namespace {

// What a job reads.
struct Traffic {
  DType dtype;
  double bytes = 0;
};

// The blocks that a worker will need next. The last to be added is fetched first.
class Lookahead {
  static constexpr Index kStepBytes = 4 * kCacheLine;
  static constexpr Index kLag = 3072;  // in bytes, between the two requests for a line

  struct Addresses {
    Index begin, end;
  };
  struct Pending {
    Addresses row;  // what is left of the current one
    Index rows, row_bytes, stride;
  };

 public:
  explicit Lookahead(Traffic traffic, Index reuse = 1)
      : step_elements_(kStepBytes / size_of(traffic.dtype)),
        is_far_(traffic.bytes > kLastLevelBytes) {
    blocks_[0] = {};
    expect_reuse(reuse);
  }

  // `reuse` is how many multiply-adds each element takes part in. With few, memory sets the speed,
  // and it serves best an even stream at the pace of the reading. A core drops the requests for
  // which its queue has no room, so those that go as far as main memory are then made twice.
  void expect_reuse(Index reuse) {
    interval_ = std::clamp<Index>(reuse, 1, 128) * (reuse < kCell ? step_elements_ : 24);
    repeats_ = reuse < kCell && is_far_;
  }

  // Marks the blocks so far as ones that `clear` can be told to keep.
  void pin() { pinned_ = count_; }
  void clear(bool keep_pinned = false) {
    count_ = pinned_ = keep_pinned ? std::min(count_, pinned_) : 0;
  }

  void add(const Matrix& block) {
    if (block.col_stride != 1 || block.rows <= 0 || block.cols <= 0 ||
        count_ + 1 == std::ssize(blocks_))
      return;
    const Index size = size_of(block.dtype), start = reinterpret_cast<Index>(block.data);
    const Index rows = block.row_stride == block.cols ? 1 : block.rows;
    const Index row_bytes = (rows == 1 ? block.rows : 1) * block.cols * size;
    blocks_[++count_] = {{start, start + row_bytes}, rows, row_bytes, block.row_stride * size};
    credit_ = 0;
    behind_ = 0;
    // The first repeats fall before the block, which a short one does not repay.
    if (repeats_ && rows * row_bytes >= 4 * kLag)
      behind_ = rows == 1 ? kLag : ceil_div(kLag, row_bytes) * block.row_stride * size;
  }

  // A loop holds one of these in registers, and tells it of its multiply-adds. It asks for a few
  // lines at a time, into the second-level cache. A burst would stall on the queue of misses.
  class Pace {
   public:
    explicit Pace(Lookahead& owner) : owner_(owner), credit_(owner.credit_) { take_row(); }
    ~Pace() {
      owner_.blocks_[owner_.count_].row = row_;
      owner_.credit_ = credit_;
    }

    FLASH_INLINE void after(Index multiply_adds) {
      for (credit_ -= multiply_adds; credit_ < 0;) {
        const Index left = row_.end - row_.begin;
        if (left > kStepBytes) [[likely]] {
          fetch(kStepBytes);
          continue;
        }
        fetch(left);
        Pending& block = owner_.blocks_[owner_.count_];
        block.row = {row_.end + block.stride - block.row_bytes, row_.end + block.stride};
        owner_.count_ -= --block.rows == 0;
        take_row();
      }
    }

   private:
    FLASH_INLINE void fetch(Index bytes) {
      const auto request = [bytes](Index address) FLASH_LAMBDA {
        FLASH_UNROLL for (Index at = 0; at < kStepBytes; at += kCacheLine) {
          if (at < bytes) __builtin_prefetch(reinterpret_cast<const void*>(address + at), 0, 2);
        }
      };
      request(row_.begin);
      if (owner_.behind_) request(row_.begin - owner_.behind_);
      row_.begin += bytes;
      credit_ += bytes == kStepBytes ? owner_.interval_ : owner_.interval_ * bytes / kStepBytes;
    }

    FLASH_INLINE void take_row() {
      row_ = owner_.blocks_[owner_.count_].row;
      if (owner_.count_ == 0) credit_ = INT64_MAX / 2;
    }

    Lookahead& owner_;
    Addresses row_;
    Index credit_;  // the multiply-adds to do before the next step
  };

 private:
  Index count_ = 0, pinned_ = 0, credit_ = 0, behind_ = 0, interval_ = 0, step_elements_;
  bool is_far_, repeats_ = false;
  // The first is empty. The others are enough for two blocks of keys and values, in pages of 8.
  std::array<Pending, 112> blocks_;
};

}  // namespace
}  // namespace flash::cpu
