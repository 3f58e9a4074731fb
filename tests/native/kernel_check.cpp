// Checks the CPU kernels without torch, so that they can run under sanitizers and emulators.
//
// Random problems go through every instruction set that the processor has, and are compared with
// the definition. Buffers have their exact size, and outputs start as NaN.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "cpu/processor.h"
#include "native/stored.h"

using namespace flash;

namespace {

std::mt19937 generator;
int failures = 0;

Index between(Index least, Index most) { return least + generator() % (most - least + 1); }
bool sometimes() { return generator() % 3 == 0; }

cpu::Threads some_threads() {
  return {int(between(1, 4)), [](int count, const std::function<void(int)>& worker) {
            std::vector<std::jthread> threads;
            for (int i = 0; i < count; ++i) threads.emplace_back(worker, i);
          }};
}

// Multiples of 1/64, which every type holds exactly.
Stored random(DType dtype, Index slices, Index rows, Index cols) {
  Stored tensor(dtype, slices, rows, cols, sometimes());
  for (Index i = 0; i < slices * rows * cols; ++i) tensor.set(i, between(-96, 96) / 64.0);
  return tensor;
}

void compare(const char* name, const Stored& ours, const std::vector<double>& exact,
             DType rounding) {
  const double tolerance[] = {1e-12, 2e-5, 2e-3, 2e-2};
  for (std::size_t i = 0; i < exact.size(); ++i) {
    if (std::abs(ours.get(i) - exact[i]) <= tolerance[int(rounding)] * (1 + std::abs(exact[i])))
      continue;
    std::printf("%s, %s[%zu]: %g, not %g\n", cpu::selected_isa().name, name, i, ours.get(i),
                exact[i]);
    ++failures;
    return;
  }
}

bool keeps(const Dropout& dropout, Index head, std::uint32_t row, std::uint32_t col) {
  const DropoutBits bits = dropout.bits(head);
  bits.key_row(row);
  bits.key_column(col);
  DropoutBits::draw(row ^= col);
  return std::int32_t(row) >= bits.threshold();
}

Dropout some_dropout() {
  static std::int64_t seed = 12345;
  return {sometimes() ? 0.25 : 0, Operand({reinterpret_cast<char*>(&seed), DType::kInt64, 1, 1}),
          INT32_MAX};
}

// The same problem once more, with its keys and values in shuffled pages.
void attend_to_pages(Problem p, const Stored& k, const Stored& v) {
  const Index size = between(1, 40), keys = k.matrix().rows, count = (keys + size - 1) / size;
  p.pages.size = size;
  for (Index page = 0; page < count; ++page) p.pages.first_rows.push_back(page * size);
  if (!sometimes()) std::ranges::shuffle(p.pages.first_rows, generator);
  const auto paged = [&](const Stored& from) {
    const Index width = from.matrix().cols, slices = from.size() / keys / width;
    Stored to(from.dtype(), slices, count * size, width, sometimes());
    for (Index i = 0; i < from.size(); ++i) {
      const Index j = i / width % keys, row = p.pages.first_rows[j / size] + j % size;
      to.set((i / width / keys * count * size + row) * width + i % width, from.get(i));
    }
    return to;
  };
  const Stored paged_k = paged(k), paged_v = paged(v);
  p.key = paged_k.operand(p.heads), p.value = paged_v.operand(p.heads);
  cpu::attention_forward(p, some_threads());
}

// Makes `mask` the dense form of a random map into `pool`.
void make_sparse(Stored& mask, std::vector<std::int64_t>& map, std::vector<char>& pool) {
  const Index keys = mask.matrix().cols, across = (keys + kMaskBlock - 1) / kMaskBlock;
  constexpr Index kArea = kMaskBlock * kMaskBlock;
  for (Index i = 0; i < 4 * kArea; ++i) pool.push_back(i < 2 * kArea ? i / kArea : !sometimes());
  for (Index i = 0; i < across; ++i) map.push_back(between(0, 3));
  for (Index i = 0; i < mask.size(); ++i) {
    const Index j = i % keys, within = i / keys * kMaskBlock + j % kMaskBlock;
    mask.set(i, pool[map[j / kMaskBlock] * kArea + within] ? 0 : -INFINITY);
  }
}

void check_attention(DType dtype) {
  const DType wide = compute_type(dtype);
  const Index group = between(1, 3), heads = group * between(1, 2), width = between(1, 40),
              value_width = between(1, 40);
  const Index queries = between(1, sometimes() ? 4 : 90),
              keys = between(1, queries < 5 ? 1100 : 230);
  const Stored q = random(dtype, heads, queries, width);
  Stored grad = random(dtype, heads, queries, value_width);
  const Range idle{between(0, queries), sometimes() ? between(0, 2 * queries) : 0};
  for (Index i = 0; i < Index(grad.size()); ++i) {
    const Index row = i / value_width % queries;
    if (row >= idle.begin && row < idle.end) grad.set(i, 0);
  }
  const Stored k = random(dtype, heads / group, keys, width),
               v = random(dtype, heads / group, keys, value_width);
  const Stored sinks = random(wide, heads, 1, 1), slopes = random(wide, heads, 1, 1);
  Stored mask = random(dtype, 1, queries, keys);
  for (Index i = 0, hidden = between(0, keys); i < queries * keys; ++i) {
    if (i % keys > hidden) mask.set(i, -INFINITY);
  }
  Stored out(dtype, heads, queries, value_width),
      state(wide, heads, queries, kStateResult + value_width);
  Stored dq(dtype, heads, queries, width), dk(dtype, heads / group, keys, width),
      dv(dtype, heads / group, keys, value_width), dmask(wide, 1, queries, keys);
  for (Index i = 0; i < queries * keys; ++i) dmask.set(i, 0);

  Problem p;
  p.heads = heads;
  p.query = q.operand(heads), p.key = k.operand(heads), p.value = v.operand(heads);
  p.out = out.operand(heads), p.state = state.operand(heads);
  Gradients g{grad.operand(heads), {}, dq.operand(heads), dk.operand(heads), dv.operand(heads), {}};
  if (sometimes()) p.sinks = sinks.operand(heads);
  if (sometimes() && keys < 40) p.slopes = slopes.operand(heads);
  if (sometimes()) p.block = {between(1, 80), between(1, 80)};
  p.scale = 0.125, p.softcap = sometimes() ? 2 : 0, p.dropout = some_dropout();
  const Band window{sometimes() ? between(0, 50) : Band::kUnbounded,
                    sometimes() ? between(0, 9) : Band::kUnbounded};
  const bool packed = sometimes();
  const Index query_cut = packed ? between(0, queries) : queries,
              key_cut = packed ? between(0, keys) : keys;
  p.sequences.emplace_back(Range{0, query_cut}, Range{0, key_cut}, window, sometimes());
  if (packed)
    p.sequences.emplace_back(Range{query_cut, queries}, Range{key_cut, keys}, window, sometimes());
  if (!packed && sometimes()) p.masks[0] = mask.operand(heads), g.biases[0] = dmask.operand(heads);
  std::vector<std::int64_t> map;
  std::vector<char> pool;
  if (!packed && !p.masks[0] && sometimes()) {
    make_sparse(mask, map, pool);
    p.block_map =
        Operand({reinterpret_cast<char*>(map.data()), DType::kInt64, 1, Index(map.size()), 0, 1});
    p.masks[0] = Operand({pool.data(), DType::kKeep, 4 * kMaskBlock, kMaskBlock, kMaskBlock, 1});
  }
  Stored mean_weights(wide, heads / group, queries, keys);
  if (!packed && !p.block_map && sometimes()) p.weights = mean_weights.operand(heads);

  std::vector<double> e_mean_weights(mean_weights.size());
  std::vector<double> e_out(out.size()), e_dq(dq.size()), e_dk(dk.size()), e_dv(dv.size()),
      e_dmask(dmask.size());
  for (Index row = 0; row < heads * queries; ++row) {
    const Index h = row / queries, i = row % queries, first_key = h / group * keys;
    const Sequence& sequence = p.sequences[i >= query_cut];
    const Range seen = sequence.keys_seen_by({i, i + 1});
    std::vector<double> weights(keys), cap_slopes(keys, 1), weight_grads(keys), kept(keys);
    double sum = p.sinks ? std::exp(sinks.get(h)) : 0, delta = 0;
    for (Index j = seen.begin; j < seen.end; ++j) {
      double score = 0;
      for (Index d = 0; d < width; ++d)
        score += p.scale * q.get(row * width + d) * k.get((first_key + j) * width + d);
      if (p.softcap)
        score = p.softcap * std::tanh(score / p.softcap),
        cap_slopes[j] -= std::pow(score / p.softcap, 2);
      if (p.slopes) score -= slopes.get(h) * std::abs(sequence.band.position(i) - j);
      sum += weights[j] = std::exp(score + (p.masks[0] ? mask.get(i * keys + j) : 0));
      kept[j] = keeps(p.dropout, h, i, j) * p.dropout.gain();
      for (Index d = 0; d < value_width; ++d)
        weight_grads[j] +=
            kept[j] * grad.get(row * value_width + d) * v.get((first_key + j) * value_width + d);
      delta += weights[j] * weight_grads[j];
    }
    for (Index j = seen.begin; j < seen.end && sum > 0; ++j) {
      const double weight = weights[j] / sum, score_grad = weight * (weight_grads[j] - delta / sum);
      e_mean_weights[(h / group * queries + i) * keys + j] += weight * kept[j] / group;
      if (g.biases[0]) e_dmask[i * keys + j] += score_grad;
      for (Index d = 0, at = (first_key + j) * value_width; d < value_width; ++d) {
        e_out[row * value_width + d] += weight * kept[j] * v.get(at + d);
        e_dv[at + d] += weight * kept[j] * grad.get(row * value_width + d);
      }
      for (Index d = 0, at = (first_key + j) * width; d < width; ++d) {
        e_dq[row * width + d] += score_grad * cap_slopes[j] * p.scale * k.get(at + d);
        e_dk[at + d] += score_grad * cap_slopes[j] * p.scale * q.get(row * width + d);
      }
    }
  }

  if (!packed && !p.masks[0] && !p.weights && p.dropout.gain() == 1) {
    attend_to_pages(p, k, v);
    compare("paged out", out, e_out, dtype);
    for (Index i = 0; i < out.size(); ++i) out.set(i, INFINITY);
  }
  const Index paired_calls = cpu::counters().paired_calls;
  if (!p.weights) fold_groups(p, &g);
  cpu::attention_forward(p, some_threads());
  cpu::attention_backward(p, g, some_threads());
  compare("out", out, e_out, dtype);
  if (p.weights) compare("weights", mean_weights, e_mean_weights, dtype);
  compare("dq", dq, e_dq, dtype);
  compare("dk", dk, e_dk, dtype);
  compare("dv", dv, e_dv, dtype);
  // Matrix units round the weights to the inputs' type, and that reaches every gradient.
  compare("dmask", dmask, e_dmask, cpu::counters().paired_calls > paired_calls ? dtype : wide);
}

void check_linear(DType dtype) {
  const Index rows = between(1, sometimes() ? 15 : 70), depth = between(1, 300),
              cols = between(1, 90);
  const Stored left = random(dtype, 1, rows, depth), right = random(dtype, 1, depth, cols),
               bias = random(dtype, 1, 1, cols);
  const Stored product(dtype, 1, rows, cols), out(dtype, 1, rows, cols);
  const Epilogue then{false,
                      Activation(between(0, 2)),
                      some_dropout(),
                      product.matrix(),
                      out.matrix(),
                      product.matrix(),
                      {},
                      {}};
  cpu::kernels().matmul({left.matrix(), right.matrix(), bias.matrix(), product.matrix()}, then,
                        some_threads());
  std::vector<double> e_product(out.size()), e_out(out.size());
  for (Index i = 0; i < rows * cols; ++i) {
    e_product[i] = bias.get(i % cols);
    for (Index d = 0; d < depth; ++d)
      e_product[i] += left.get(i / cols * depth + d) * right.get(d * cols + i % cols);
    const double x = product.get(i),
                 activated[] = {x, std::max(x, 0.0), x * std::erfc(-x / std::sqrt(2)) / 2};
    e_out[i] = x + activated[int(then.activation)] * keeps(then.dropout, 0, i / cols, i % cols) *
                       then.dropout.gain();
  }
  compare("product", product, e_product, dtype);
  compare("epilogue", out, e_out, dtype);
}

}  // namespace

// Arguments: how many problems per instruction set, and the fastest set that is expected.
int main(int, char** arguments) {
  const int count = std::atoi(arguments[1]);
  int total = 0;
  if (arguments[2] && cpu::supported_isas()[0] != arguments[2]) ++failures;
  for (const std::string& isa : cpu::supported_isas()) {
    cpu::select_isa(isa);
    for (int i = 0; i < count; ++i, ++total) {
      cpu::prefers_small_tiles = between(0, 1);
      const DType dtype = DType(i % 4);
      (i / 4 % 4 || dtype == DType::kFloat64 ? check_attention : check_linear)(dtype);
    }
    std::printf("%s ", isa.c_str());
  }
  std::printf("\nkernels: %d passed, %d failed\n", total - failures, failures);
  return failures > 0;
}
