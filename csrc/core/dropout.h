// Counter-based dropout bits. flash_ext/dropout_bits.py computes the same in torch operators.
//
// Whether an element is kept depends on the seed and on its coordinates (head, row, column) alone,
// so the backward recomputes the decision, under any tiling and on any device. Rows and columns
// each get a 32-bit key through a keyed permutation, so that no two share one. An element then
// costs two multiplications: the keys are already random, and only their XOR structure has to go.
#pragma once

#include <cstdint>

#include "core/operand.h"

namespace flash {

// MurmurHash3's finaliser, a permutation of 32 bits. `Word` is uint32_t or a vector of them.
// Words pass by reference because this header is compiled without the wide registers' ABI.
template <class Word>
[[gnu::always_inline]] inline void avalanche(Word& x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  x ^= x >> 16;
}

class DropoutBits {
 public:
  DropoutBits() = default;

  DropoutBits(std::int64_t seed, Index head, double probability)
      : threshold_(static_cast<std::int32_t>(
            static_cast<std::int64_t>(std::min(probability * 0x1p32, 0x1p32 - 1)) + INT32_MIN)) {
    for (std::uint32_t i = 0; i < 4; ++i) {
      std::uint32_t key = (i + 1) * 0x9E3779B9u;
      for (const Index word : {seed, seed >> 32, head}) {
        key ^= static_cast<std::uint32_t>(word);
        avalanche(key);
      }
      keys_[i] = key;
    }
  }

  // These two turn an index into its key, in place.
  template <class Word>
  [[gnu::always_inline]] void key_row(Word& index) const {
    permute(index, keys_[0], keys_[1]);
  }
  template <class Word>
  [[gnu::always_inline]] void key_column(Word& index) const {
    permute(index, keys_[2], keys_[3]);
  }

  // Turns `row key ^ column key` into the element's bits, in place.
  template <class Word>
  [[gnu::always_inline]] static void draw(Word& x) {
    x *= 0x85EBCA6Bu;
    x = (x ^ (x >> 16)) * 0xC2B2AE35u;
  }

  // An element is dropped when its bits, read as a signed number, lie below this.
  std::int32_t threshold() const { return threshold_; }
  const std::uint32_t* keys() const { return keys_; }

 private:
  template <class Word>
  [[gnu::always_inline]] static void permute(Word& x, std::uint32_t first, std::uint32_t second) {
    x ^= first;
    avalanche(x);
    x += second;
    avalanche(x);
  }

  std::uint32_t keys_[4] = {};
  std::int32_t threshold_ = INT32_MIN;
};

struct Dropout {
  double probability = 0;
  Operand seed;  // one per `heads_per_seed` consecutive heads
  Index heads_per_seed = 1;
  Index first_row = 0, first_column = 0;  // the coordinates of a shard's corner

  explicit operator bool() const { return probability > 0; }
  // The factor on kept elements. At probability 1 it also removes what the threshold lets through.
  double gain() const { return probability < 1 ? 1 / (1 - probability) : 0; }

  DropoutBits bits(Index head) const {
    if (!*this) return {};
    return {*seed.at(head).row<std::int64_t>(0), head % heads_per_seed, probability};
  }
};

}  // namespace flash
