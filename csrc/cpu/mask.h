// Applies the masks and the band to a tile of scores.
#pragma once

#include "cpu/matmul/pack.h"

namespace flash::cpu {
namespace {

// A hidden score is -inf even if it was NaN, as it would be in a tile that is skipped.
template <class T>
FLASH_INLINE void add_bias(T* scores, Vec<T> bias) {
  store(scores, bias == -kInfinity<T> ? bias : load(scores) + bias);
}

template <class T>
void add_mask(const Matrix& mask, Rows<T> scores) {
  with_mask_type<T>(mask.dtype, [mask, scores]<class Stored>() {
    if (mask.row_stride != 0 && mask.rows > 1) {
      return for_each_column<T, Stored>(mask, scores,
                                        [](T* at, Vec<T> bias, Index) { add_bias(at, bias); });
    }
    for (Index first = 0; first < mask.cols; first += kLanes<T>) {
      const Index count = std::min<Index>(kLanes<T>, mask.cols - first);
      T per_key[kLanes<T>];
      store(per_key,
            load_as<T>(mask.row<Stored>(0) + first * mask.col_stride, count, mask.col_stride));
      for (Index j = 0; j < count; ++j) {
        for (Index i = 0; i < mask.rows; i += kLanes<T>) {
          add_bias(scores[first + j] + i, splat(per_key[j]));
        }
      }
    }
  });
}

// Adds mask `m`. A sparse one comes a block at a time.
template <class T>
void add_mask(const Problem& problem, int m, Index head, Range queries, Range keys,
              Rows<T> scores) {
  const Matrix mask = problem.masks[m].at(head);
  if (m > 0 || !problem.block_map) return add_mask(mask.block(queries, keys), scores);
  const Matrix map = problem.block_map.at(head);
  const auto in_block = [](Range all, Index first) {
    return all.piece(first, kMaskBlock - first % kMaskBlock).shifted(first % kMaskBlock - first);
  };
  for (Index i = queries.begin; i < queries.end; i += in_block(queries, i).size()) {
    for (Index j = keys.begin; j < keys.end; j += in_block(keys, j).size()) {
      const Index block = map.row<Index>(i / kMaskBlock)[j / kMaskBlock * map.col_stride];
      if (block == kKeptBlock) continue;
      add_mask(mask.block(in_block(queries, i).shifted(block * kMaskBlock), in_block(keys, j)),
               scores.from(j - keys.begin, i - queries.begin));
    }
  }
}

template <class T>
void apply_band(const Band& band, const Tile& tile, Rows<T> scores) {
  for (Index i = tile.queries.begin; i < tile.queries.end; i += kLanes<T>) {
    const Vec<T> lane = iota<T, kLanes<T>>() * T(band.step);
    // Key j is hidden from the lanes where `side * (j - edge - lane)` is positive.
    const auto hide = [&](Range keys, Index edge, T side) {
      Vec<T> beyond = side * (T(keys.begin - edge) - lane);
      for (Index j = keys.begin; j < keys.end; ++j, beyond += side) {
        T* at = scores[j - tile.keys.begin] + (i - tile.queries.begin);
        store(at, beyond > 0 ? splat(-kInfinity<T>) : load(at));
      }
    };
    const Range inside = band.seen_by_all(tile.queries.piece(i, kLanes<T>));
    hide(tile.keys.clipped({tile.keys.begin, inside.begin}), band.position(i) - band.left, -1);
    hide(tile.keys.clipped({inside.end, tile.keys.end}), band.position(i) + band.right, 1);
  }
}

inline bool is_all_visible(const Band& band, const Tile& tile) {
  return std::ranges::all_of(tile.masked, &Range::empty) &&
         band.seen_by_all(tile.queries).clipped(tile.keys) == tile.keys;
}

template <class T>
void apply_masks(const Problem& problem, const Task& task, const Tile& tile, Rows<T> scores) {
  if (is_all_visible(task.sequence->band, tile)) return;
  for (int m = 0; m < kMasks; ++m) {
    const Range keys = tile.masked[m];
    if (keys.empty()) continue;
    add_mask(problem, m, task.head, tile.queries, keys, scores.from(keys.begin - tile.keys.begin));
  }
  apply_band(task.sequence->band, tile, scores);
}

}  // namespace
}  // namespace flash::cpu
