// Soft-capping and ALiBi, on a tile of scores.
#pragma once

#include "cpu/matmul/pack.h"
#include "cpu/simd/exp.h"

namespace flash::cpu {
namespace {

// scores = cap * tanh(scores / cap). `slopes`, if given, receives the derivative.
template <class T>
void apply_softcap(T cap, const Tile& tile, Rows<T> scores, Rows<T> slopes) {
  const Index keys = tile.keys.size(), queries = tile.queries.size();
  const T inverse = 1 / cap;
  for (Index i = 0; i < queries; i += kLanes<T>) {
    for (Index j = 0; j < keys; ++j) {
      const Vec<T> bounded = tanh<T>(load(scores[j] + i) * inverse);
      store(scores[j] + i, bounded * cap);
      if (slopes.data) store(slopes[j] + i, 1 - bounded * bounded);
    }
  }
}

template <class T>
void softcap_gradient(const Tile& tile, Rows<T> slopes, Rows<T> grads) {
  const Index keys = tile.keys.size(), queries = tile.queries.size();
  for (Index i = 0; i < queries; i += kLanes<T>) {
    for (Index j = 0; j < keys; ++j) store(grads[j] + i, load(grads[j] + i) * load(slopes[j] + i));
  }
}

// scores -= slope * |position - key|, with one slope for each of the tile's queries.
template <class T>
void apply_alibi(const Matrix& slopes, const Band& band, const Tile& tile, Rows<T> scores) {
  const Index keys = tile.keys.size();
  for (Index i = 0; i < slopes.rows; i += kLanes<T>) {
    const Vec<T> slope = load_as<T>(slopes.row<T>(i), slopes.rows - i, slopes.row_stride);
    const Vec<T> ahead = iota<T, kLanes<T>>() * T(band.step) +
                         T(band.position(tile.queries.begin + i) - tile.keys.begin);
    Vec<T> key{};
    for (Index j = 0; j < keys; ++j, key += 1) {
      store(scores[j] + i, load(scores[j] + i) - slope * magnitude<T>(ahead - key));
    }
  }
}

}  // namespace
}  // namespace flash::cpu
