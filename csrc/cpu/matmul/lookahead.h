// Prefetching, spread through the products so that memory is read while arithmetic goes on.
#pragma once

namespace flash::cpu {
namespace {

// The blocks that a worker will need next.
class Lookahead {
 public:
  void clear() { current_ = count_ = 0; }

  void add(const Matrix& block) {
    if (block.col_stride != 1 || block.rows <= 0 || count_ == std::ssize(blocks_)) return;
    const Index size = size_of(block.dtype);
    blocks_[count_++] = {block.data, block.rows, block.cols * size, block.row_stride * size};
  }

  // Asks for about this many more bytes, in whole rows, into the second-level cache.
  FLASH_INLINE void advance(Index bytes) {
    while (bytes > 0 && current_ < count_) {
      Pending& block = blocks_[current_];
      for (Index at = 0; at < block.row_bytes; at += kCacheLine)
        __builtin_prefetch(block.row + at, 0, 2);
      bytes -= block.row_bytes + 1;
      block.row += block.stride;
      current_ += --block.rows == 0;
    }
  }

 private:
  struct Pending {
    const char* row;
    Index rows, row_bytes, stride;
  };

  std::array<Pending, 10> blocks_;
  Index current_ = 0, count_ = 0;
};

}  // namespace
}  // namespace flash::cpu
