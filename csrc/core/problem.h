// The one description of an attention problem, which travels from the binding to the kernels.
#pragma once

#include <array>
#include <vector>

#include "core/dropout.h"
#include "core/operand.h"

namespace flash {

// A query stands at a position among the keys, and sees `left` keys before it and `right` after.
struct Band {
  static constexpr Index kUnbounded = Index{1} << 40;

  Index left = kUnbounded, right = kUnbounded;
  Index origin = 0;
  Index step = 1;  // 0 when the rows are one query of several heads

  Index position(Index query) const { return origin + query * step; }
  // The keys that some of these queries see, and those that all of them see.
  Range seen_by_any(Range queries) const {
    return {position(queries.begin) - left, position(queries.end - 1) + right + 1};
  }
  Range seen_by_all(Range queries) const {
    return {position(queries.end - 1) - left, position(queries.begin) + right + 1};
  }
};

// The queries and the keys that attend to each other. Only packed inputs have several.
struct Sequence {
  Range queries, keys;
  Band band;

  Sequence(Range queries, Range keys, Band window, bool bottom_right)
      : queries(queries), keys(keys), band(window) {
    band.origin += bottom_right ? keys.end - 1 - (queries.end - 1) * band.step
                                : keys.begin - queries.begin * band.step;
  }

  Range keys_seen_by(Range some) const { return band.seen_by_any(some).clipped(keys); }
};

// Queries and keys in a block of work. 0 leaves the choice to the kernel.
struct BlockSize {
  Index queries = 0, keys = 0;
};

// The modules have two masks, and their sum would be as large as the scores.
constexpr int kMasks = 2;
// What is added to a row's logits, and can have a gradient: the masks, and then the sinks.
constexpr int kBiases = kMasks + 1, kSinks = kMasks;

// A sparse mask is a pool of square blocks, one below the other, and a map that names one of them
// for each block of scores. The pool's first block hides everything, and its second nothing.
constexpr Index kMaskBlock = 128, kHiddenBlock = 0, kKeptBlock = 1;

// Where the keys of a paged cache lie. Key j is in page j / size, and each sequence starts a page.
struct Pages {
  Index size = 0;
  std::vector<Index> first_rows;

  explicit operator bool() const { return size > 0; }

  // Calls `body(rows, how many keys come before them)` for the keys that follow each other in
  // memory.
  template <class Body>
  [[gnu::always_inline]] void for_each_run(Range keys, Body body) const {
    const Index* first = first_rows.data() + keys.begin / size;
    for (Index done = 0, skipped = keys.begin % size; done < keys.size(); skipped = 0) {
      Range rows{*first + skipped, *first + size};
      while (done + rows.size() < keys.size() && *++first == rows.end) rows.end += size;
      rows = rows.piece(rows.begin, keys.size() - done);
      body(rows, done);
      done += rows.size();
    }
  }
};

// The columns of `Problem::state`, which the forward leaves for the backward. The maximum and the
// sum stay apart because their logsumexp loses the sum under a huge bias. For half types the result
// may follow unrounded: the backward subtracts it from a near-equal value.
constexpr Index kStateMax = 0, kStateSum = 1, kStateResult = 2;

// Matrix units need an estimate of each query's mean key: see cpu/key_offset.h. The mean over keys
// with this share of the weight is at worst sqrt(7) standard deviations from it.
constexpr double kKeySample = 1.0 / 8;

// score = softcap(scale * q . k) - slope * |position - j| + masks
struct Problem {
  Index heads = 0;
  Operand query;                      // L x D
  Operand key;                        // S x D
  Operand value;                      // S x Dv
  std::array<Operand, kMasks> masks;  // L x S, optional
  Operand sinks, slopes;              // L x 1, optional, in the compute type
  Operand block_map;                  // optional; the first mask is then the pool
  std::vector<Sequence> sequences;    // together, they hold each query and each key once
  Pages pages;                        // optional; the sequences' keys are then numbered by it
  double scale = 1;
  double softcap = 0;  // 0 for none
  Dropout dropout;
  BlockSize block;

  Operand out;    // L x Dv
  Operand state;  // L x 2 or L x (2 + Dv), in the compute type
  Operand lse;    // L x 1, optional, in the compute type
  // L x S, optional, in the compute type: the weights after dropout. Consecutive heads that share
  // them are averaged.
  Operand weights;

  DType dtype() const { return query.layout().dtype; }
  Index queries() const { return query.layout().rows; }
  Index keys() const { return key.layout().rows; }
  Index key_width() const { return query.layout().cols; }
  Index value_width() const { return value.layout().cols; }
  bool keeps_result() const { return state.layout().cols > kStateResult; }
  // The most keys in one sequence, or the most queries.
  Index longest(bool keys) const;
  // Whether some score within a sequence can be hidden.
  bool may_hide() const;
  // How many consecutive heads read the same keys and values.
  Index group() const { return std::min(key.run_of_heads(heads), value.run_of_heads(heads)); }
};

struct Gradients {
  Operand out, lse;                     // given; that of the logsumexp is optional
  Operand query, key, value;            // written in full
  std::array<Operand, kBiases> biases;  // optional; zeroed beforehand, in the compute type
};

// Where each head has one query, makes those of a group the rows of one head, which then reads
// its keys and values once. It does nothing where the operands' strides do not allow that.
void fold_groups(Problem& problem, Gradients* gradients = nullptr);

}  // namespace flash
