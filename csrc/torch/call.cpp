#include "torch/call.h"

#include <cmath>

namespace flash::binding {
namespace {

// Where each sequence starts, and then where the last ends.
std::vector<Index> read_offsets(const Tensor& tensor, Index tokens) {
  const char* name = tensor.name();
  require(tensor.dtype() == DType::kInt64 && tensor.rank() == 1 && tensor.numel() > 0, name,
          " must be an int64 vector that is not empty, not ", tensor.dtype(), " ", tensor.shape());
  const Matrix row = tensor.matrix();
  std::vector<Index> offsets(row.cols);
  for (Index i = 0; i < row.cols; ++i) {
    offsets[i] = row.row<Index>(0)[i * row.col_stride];
    require(i > 0 || offsets[i] == 0, name, " must start at 0, not ", offsets[i]);
    const Index previous = offsets[std::max<Index>(i - 1, 0)];
    require(offsets[i] >= previous, name, " decreases from ", previous, " to ", offsets[i],
            " at index ", i);
  }
  require(offsets.back() <= tokens, name, " ends at ", offsets.back(), ", but there are only ",
          tokens, " tokens");
  return offsets;
}

}  // namespace

Call::Call(const ProblemFields& given)
    : query(given.query, "query"),
      key(given.key, "key"),
      value(given.value, "value"),
      biases{optional_tensor(given.mask, "mask"), optional_tensor(given.second_mask, "second_mask"),
             optional_tensor(given.sinks, "sinks")},
      leading(query.leading()) {
  describe_operands();
  for (int m = 0; m < kMasks; ++m) {
    if (biases[m]) problem.masks[m] = describe_mask(*biases[m], given.true_blocks);
  }
  if (given.block_map || given.block_pool) describe_sparse_mask(given);
  if (biases[kSinks]) problem.sinks = per_query(*biases[kSinks]);
  if (given.alibi_slopes) problem.slopes = per_query({*given.alibi_slopes, "alibi_slopes"});
  describe_sequences(given);
  problem.scale = given.scale.value_or(1 / std::sqrt(std::max<Index>(problem.key_width(), 1)));
  problem.softcap = given.softcap;
  problem.dropout = describe_dropout(given.dropout_p, given.seed, leading);
  problem.dropout.first_row = given.first_query;
  problem.dropout.first_column = given.first_key;
  problem.block = {given.block_queries, given.block_keys};
  const auto [queries, keys] = problem.block;
  require((queries > 0 && keys > 0) || (queries == 0 && keys == 0),
          "block sizes must both be positive or both be 0, not ", queries, " and ", keys);
}

Operand Call::per_query(const Tensor& tensor) const {
  require(tensor.dtype() == compute(), tensor.name(), " must be ", compute(), ", not ",
          tensor.dtype());
  return tensor.operand(leading, query.size(-2), 1, compute());
}

void Call::describe_operands() {
  require(query.is_floating(), "query must be floating-point, not ", query.dtype());
  require(query.rank() >= 2 && key.rank() == query.rank(),
          "query and key must have the same two or more dimensions, not ", query.shape(), " and ",
          key.shape());
  key.expect(with_matrix(key.leading(), key.size(-2), query.size(-1)), query.dtype());
  value.expect(with_matrix(key.leading(), key.size(-2), value.size(-1)), query.dtype());
  // Dropout counts coordinates in 32 bits, and scratch sizes must not overflow.
  for (const Index size : {query.size(-2), key.size(-2), query.size(-1), value.size(-1)}) {
    require(size <= INT32_MAX, "lengths and widths must be below 2^31, not ", size);
  }
  problem.heads = 1;
  for (const Index size : leading) {
    require(
        !__builtin_mul_overflow(problem.heads, size, &problem.heads) && problem.heads <= INT32_MAX,
        "query ", query.shape(), " must have fewer than 2^31 heads in all");
  }
  problem.query = query.operand(leading);
  problem.key = key.operand(leading);
  problem.value = value.operand(leading);
}

Operand Call::describe_mask(const Tensor& mask, bool true_blocks) const {
  const DType dtype = mask.dtype();
  const bool widens = mask.is_floating() && compute_type(dtype) == compute();
  require(dtype == DType::kKeep || dtype == DType::kFloat32 || widens, "the kernels for ",
          query.dtype(), " cannot read a ", mask.name(), " of ", dtype);
  return mask.operand(leading, problem.queries(), problem.keys(),
                      dtype == DType::kKeep && true_blocks ? DType::kBlock : dtype);
}

void Call::describe_sparse_mask(const ProblemFields& given) {
  require(given.block_map && given.block_pool && !given.mask,
          "block_map and block_pool go together, in place of mask");
  const Tensor map(*given.block_map, "block_map"), pool(*given.block_pool, "block_pool");
  const Index blocks = pool.size(-3);
  pool.expect({std::max(blocks, kKeptBlock + 1), kMaskBlock, kMaskBlock}, DType::kKeep);
  require(pool.stride(-3) == kMaskBlock * kMaskBlock && pool.stride(-2) == kMaskBlock &&
              pool.stride(-1) == 1,
          "block_pool must be contiguous");
  require(map.dtype() == DType::kInt64, "block_map must be int64, not ", map.dtype());
  problem.block_map = map.operand(leading, ceil_div(problem.queries(), kMaskBlock),
                                  ceil_div(problem.keys(), kMaskBlock), DType::kInt64);
  if (problem.block_map) problem.masks[0] = Operand(pool.flattened());
}

// Returns the sequence's keys.
Range Call::describe_pages(const Matrix& table, Index sequence, Index length) {
  auto& [size, first_rows] = problem.pages;
  const Index first = std::ssize(first_rows) * size;
  require(ceil_div(length, size) <= table.cols && first + length <= INT32_MAX, "sequence ",
          sequence, " has ", length, " keys, but only ", table.cols, " pages of ", size);
  for (Index page = 0; page * size < length; ++page) {
    const Index row = table.row<Index>(sequence)[page * table.col_stride];
    require(row >= 0 && row <= problem.keys() - std::min(size, length - page * size), "page ", page,
            " of sequence ", sequence, " starts at row ", row, " of only ", problem.keys());
    first_rows.push_back(row);
  }
  return {first, first + length};
}

void Call::describe_sequences(const ProblemFields& given) {
  const auto bound = [](Index side) {
    return side < 0 ? Band::kUnbounded : std::min(side, Band::kUnbounded);
  };
  for (const Index first : {given.first_query, given.first_key}) {
    require(first >= 0 && first < 1 << 28, "a shard must start below 2^28, not at ", first);
  }
  const Band window{bound(given.left), bound(given.right), given.first_query - given.first_key,
                    !given.same_position};
  const auto add = [&](Range queries, Range keys) {
    problem.sequences.emplace_back(queries, keys, window, given.bottom_right);
  };
  const Index queries = problem.queries(), keys = problem.keys();
  if (!given.cu_seq_q && !given.cu_seq_k && !given.page_rows) return add({0, queries}, {0, keys});

  require(given.cu_seq_q && given.cu_seq_k && !biases[0] && !biases[1] && !given.block_map,
          "packed sequences need both cu_seq_q and cu_seq_k, and take no mask");
  require(problem.sinks.layout().row_stride == 0 || given.page_rows,
          "packed sequences take one sink per head");
  const auto q = read_offsets({*given.cu_seq_q, "cu_seq_q", Where::kHost}, queries);
  const auto k =
      read_offsets({*given.cu_seq_k, "cu_seq_k", Where::kHost}, given.page_rows ? INT32_MAX : keys);
  require(q.size() == k.size(), "cu_seq_q has ", q.size(), " offsets, but cu_seq_k has ", k.size());
  Matrix table;
  if (given.page_rows) {
    const Tensor rows(*given.page_rows, "page_rows", Where::kHost);
    rows.expect({std::ssize(q) - 1, rows.size(-1)}, DType::kInt64);
    require(given.page_size > 0 && given.page_size <= INT32_MAX && given.dropout_p == 0,
            "a paged cache needs a positive page_size, and takes no dropout");
    table = rows.matrix();
    problem.pages.size = given.page_size;
  }
  for (std::size_t i = 1; i < q.size(); ++i) {
    add({q[i - 1], q[i]},
        problem.pages ? describe_pages(table, i - 1, k[i] - k[i - 1]) : Range{k[i - 1], k[i]});
  }
  // Tokens past the last offset are padding, which attends to nothing.
  if (q.back() < queries || q.size() == 1) add({q.back(), queries}, {keys, keys});
  if (k.back() < keys && !problem.pages) add({queries, queries}, {k.back(), keys});
}

}  // namespace flash::binding
