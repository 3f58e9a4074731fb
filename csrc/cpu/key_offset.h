// Takes out of dQ the error that is in proportion to what a query's keys have in common.
//
// A row of dS sums to zero, so an offset that all keys share drops out of dQ = dS K. Matrix units
// round dS, and rounded the weights from which delta came. The row then misses its sum by a little,
// and dQ errs by that much times the keys' weighted mean, which this class estimates.
#pragma once

#include "cpu/bias_gradient.h"
#include "cpu/matmul/sums.h"

namespace flash::cpu {
namespace {

template <class T>
class KeyOffset {
 public:
  KeyOffset(Index queries, Index width)
      : width_(width), key_buffer_(queries, width), totals_(queries ? kTotals : 0, queries) {}

  void start_queries() {
    keys_ = {key_buffer_, width_};
    totals_.clear(kTotals);
  }

  // Each of these takes a tile with so many keys, and `queries` counted from the block's first.

  // dS, before the soft cap's slope.
  void add_gradients(Rows<T> grads, Index keys, Range queries) {
    for (Index i = 0; i < queries.size(); i += kLanes<T>) {
      Vec<T> sum{};
      for (Index j = 0; j < keys; ++j) sum += load(grads[j] + i);
      add(kGradients, queries.begin + i, sum);
    }
  }

  // What rounding added to each query's sum of dS.
  void add_rounding(const T* errors, Range queries) {
    for (Index i = 0; i < queries.size(); i += kLanes<T>)
      add(kRounding, queries.begin + i, load(errors + i));
  }

  // Zeroes the weights of the queries whose sample is large enough. Returns whether any is not, in
  // which case the weights times the keys have to be added to `keys_at`.
  bool sample(Rows<T> weights, Rows<T> cap_slopes, Index keys, Range queries) {
    const T* sampled = totals_[kWeights] + queries.begin;
    if (std::none_of(sampled, sampled + queries.size(), [](T w) { return w < kKeySample; }))
      return false;
    for (Index i = 0; i < queries.size(); i += kLanes<T>) {
      const auto is_short = load(sampled + i) < T(kKeySample);
      Vec<T> sum{}, sloped{};
      for (Index j = 0; j < keys; ++j) {
        const Vec<T> weight = is_short ? load(weights[j] + i) : Vec<T>{};
        store(weights[j] + i, weight);
        sum += weight;
        sloped += cap_slopes.data ? weight * load(cap_slopes[j] + i) : weight;
      }
      add(kWeights, queries.begin + i, sum);
      add(kSlopes, queries.begin + i, sloped);
    }
    return true;
  }
  Into<T> keys_at(Range queries) { return keys_.at(queries); }

  void correct(Rows<T> query_grads, Index queries, RowTerms<T> rows, bool has_sinks) {
    const Rows<T> keys = keys_.total(queries);
    for (Index i = 0; i < queries; ++i) {
      const T weight = totals_[kWeights][i], sink = has_sinks ? rows.sink_weight[i] : 0;
      if (!(weight > std::numeric_limits<T>::epsilon())) continue;
      const T missed = totals_[kGradients][i] - (rows.lse_grad[i] + sink * rows.delta[i]);
      const T excess = totals_[kRounding][i] + missed * (1 - sink) * totals_[kSlopes][i] / weight;
      for (Index d = 0; d < width_; d += kLanes<T>)
        store(query_grads[i] + d, load(query_grads[i] + d) - excess / weight * load(keys[i] + d));
    }
  }

 private:
  enum Total { kGradients, kRounding, kWeights, kSlopes, kTotals };

  void add(Total total, Index query, Vec<T> more) {
    store(totals_[total] + query, load(totals_[total] + query) + more);
  }

  Index width_;
  RowBuffer<T> key_buffer_, totals_;
  Sums<T> keys_;
};

}  // namespace
}  // namespace flash::cpu
