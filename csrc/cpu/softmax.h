// The softmax of a tile, online in the forward and recomputed in the backward.
//
// Scores stay in natural units until the maximum is subtracted. Folding log2(e) into the scale
// would save a multiplication, but a bias of finfo.min would then overflow.
#pragma once

#include "cpu/matmul/pack.h"
#include "cpu/simd/exp.h"

namespace flash::cpu {
namespace {

// The running maximum starts finite, so a row with no visible key never computes -inf - -inf.
template <class T>
constexpr T kNoMaximum = std::numeric_limits<T>::lowest();

// Turns the rows' sums into the factors from exponentials to weights. A row with no key gets zero.
template <class T>
void invert_sums(T* sums, Index rows, T gain) {
  for (Index i = 0; i < rows; i += kLanes<T>) {
    const Vec<T> sum = load(sums + i);
    store(sums + i, sum == 0 ? sum : 1 / sum * gain);
  }
}

template <class T>
FLASH_INLINE Vec<T> column_maximum(Rows<T> column, Index keys, Vec<T> start) {
  constexpr int kChains = 4;  // hides the instruction's latency
  Vec<T> chains[kChains] = {start, start, start, start};
  Index j = 0;
  for (; j + kChains <= keys; j += kChains) {
    FLASH_UNROLL for (int c = 0; c < kChains; ++c) {
      chains[c] = maximum(chains[c], load(column[j + c]));
    }
  }
  for (; j < keys; ++j) chains[0] = maximum(chains[0], load(column[j]));
  return maximum(maximum(chains[0], chains[1]), maximum(chains[2], chains[3]));
}

// Calls `body(j, x)` for runs of keys, where x is an array with room for a vector per key from j
// on.
template <class T, class Body>
FLASH_INLINE void in_batches(Range keys, Body body) {
  constexpr int kBatch = 4;
  Vec<T> batch[kBatch], single[1];
  Index j = keys.begin;
  for (; j + kBatch <= keys.end; j += kBatch) body(j, batch);
  FLASH_PRAGMA(GCC unroll 1) for (; j < keys.end; ++j) body(j, single);
}

// Pads packed rows with hidden scores to whole vectors, makes each of those a row, and counts them.
template <class T>
Index as_whole_vectors(Rows<T>& scores, Index rows) {
  const Index used = rows * scores.stride, vectors = ceil_div(used, kLanes<T>);
  scores.stride = kLanes<T>;
  const Vec<T> place = iota<T, kLanes<T>>() + T((vectors - 1) * kLanes<T>);
  store(scores[vectors - 1], place < T(used) ? load(scores[vectors - 1]) : splat(-kInfinity<T>));
  return vectors;
}

// Turns scores into exp(score - maximum), and brings each query's `max` and `sum` up to date.
// `decay` receives the factor by which the results summed so far shrink. If the rows of `scores`
// are packed, a query has every lane that is a `period` from its own.
template <class T, class Keep>
[[gnu::noinline]] void online_softmax(const Tile& tile, Rows<T> scores, T* max, T* sum, T* decay,
                                      Keep dropout) {
  const Index queries = tile.queries.size(), period = scores.stride;
  const Index keys =
      period < kLanes<T> ? as_whole_vectors(scores, tile.keys.size()) : tile.keys.size();
  for (Index i = 0; i < queries; i += kLanes<T>) {
    const Rows<T> column = scores.from(0, i);
    const Keep keep = dropout.lanes_from(i);
    const Vec<T> old_max = iota<T, kLanes<T>>() < T(period) ? load(max + i) : splat(kNoMaximum<T>);
    const Vec<T> new_max = fold_maximum<T>(column_maximum(column, keys, old_max), period);
    Vec<T> tile_sum{};
    // In runs, because each small weight would round on being added to a large sum.
    for (Index first = 0; first < keys; first += 2 * kCell) {
      Vec<T> run_sum{};
      const Range run = Range{0, keys}.piece(first, 2 * kCell);
      in_batches<T>(run, [&]<int kCount>(Index j, Vec<T>(&weights)[kCount]) FLASH_LAMBDA {
        FLASH_UNROLL for (int n = 0; n < kCount; ++n) weights[n] = load(column[j + n]) - new_max;
        exp_nonpositive<T>(weights);
        FLASH_UNROLL for (int n = 0; n < kCount; ++n) store(column[j + n], keep(j + n, weights[n]));
        FLASH_UNROLL for (int n = kCount - 1; n > 0; --n) weights[(n - 1) / 2] += weights[n];
        run_sum += weights[0];
      });
      tile_sum += run_sum;
    }
    const Vec<T> shrink = exp_nonpositive<T>(old_max - new_max);
    store(max + i, new_max);
    store(sum + i, load(sum + i) * shrink + fold_sum<T>(tile_sum, period));
    store(decay + i, shrink);
  }
}

// Turns scores into the weights P that dropout keeps, and `grads` from dP into
// dS = P * (dP - delta), where delta is the query's sum of P * dP.
template <class T, class Keep>
[[gnu::noinline]] void softmax_gradient(const Tile& tile, Rows<T> scores, Rows<T> grads,
                                        const T* max, const T* inverse_sum, const T* delta,
                                        Keep dropout) {
  const Index keys = tile.keys.size(), queries = tile.queries.size();
  for (Index i = 0; i < queries; i += kLanes<T>) {
    const Keep keep = dropout.lanes_from(i);
    const Vec<T> shift = load(max + i), factor = load(inverse_sum + i), mean = load(delta + i);
    in_batches<T>({0, keys}, [&]<int kCount>(Index j, Vec<T>(&powers)[kCount]) FLASH_LAMBDA {
      Rows<T> score = scores.from(j, i), grad = grads.from(j, i);
      FLASH_UNROLL for (int n = 0; n < kCount; ++n) powers[n] = load(score[n]) - shift;
      exp_nonpositive<T>(powers);
      FLASH_UNROLL for (int n = 0; n < kCount; ++n) {
        const Vec<T> weight = powers[n] * factor;
        const Vec<T> kept = keep(j + n, weight), kept_grad = keep(j + n, load(grad[n]));
        store(score[n], kept);
        store(grad[n], weight * (kept_grad - mean));
      }
    });
  }
}

// Where one key has all of a query's weight, dP and delta are one number, summed in two orders.
// Their difference is then only rounding, and dS is exactly the logsumexp's gradient, or NaN.
template <class T>
void settle_sole_keys(const Tile& tile, Rows<T> weights, Rows<T> grads, const T* inverse_sum,
                      const T* lse_grad) {
  for (Index i = 0; i < tile.queries.size(); i += kLanes<T>) {
    if (sum_lanes<T>(load(inverse_sum + i) == 1 ? splat<T>(1) : Vec<T>{}) == 0) continue;
    for (Index j = 0; j < tile.keys.size(); ++j) {
      const Vec<T> grad = load(grads[j] + i);
      store(grads[j] + i, load(weights[j] + i) == 1 ? 0 * grad + load(lse_grad + i) : grad);
    }
  }
}

}  // namespace
}  // namespace flash::cpu
