#include "vulkan/launch/attention_call.h"

namespace flash::vulkan {
namespace {

// Positions, and their sums with a window, must fit the shaders' 32-bit integers.
constexpr Index kLongest = 1 << 28;
constexpr Index kWidest = 4096;  // one step of a wider head would outlast a round

const Problem& checked(const Problem& problem) {
  if (std::max({problem.queries(), problem.keys(),
                std::ssize(problem.pages.first_rows) * problem.pages.size}) >= kLongest ||
      std::max(problem.key_width(), problem.value_width()) > kWidest) {
    fail("attention on Vulkan takes lengths below 2^28 and widths up to 4096");
  }
  for (const Operand& mask : problem.masks) {
    const Matrix& m = mask.layout();
    if (std::max((m.rows > 1) * m.row_stride, (m.cols > 1) * m.col_stride) * size_of(m.dtype) >> 32)
      fail("on Vulkan, a mask's rows and columns must lie under 4 GiB apart: make it contiguous");
  }
  return problem;
}

std::vector<std::int64_t> several_seeds(const Problem& problem) {
  std::vector<std::int64_t> seeds;
  const Dropout& dropout = problem.dropout;
  for (Index head = 0; dropout.seed.slices() > 1 && head < problem.heads;
       head += dropout.heads_per_seed) {
    seeds.push_back(*dropout.seed.at(head).row<std::int64_t>(0));
  }
  return seeds;
}

gpu::Block block_of(const Sequence& s, Index first) {
  return {int(first),        int(s.queries.begin), int(s.queries.end),
          int(s.keys.begin), int(s.keys.end),      int(s.band.origin)};
}

std::vector<gpu::Block> packed_blocks(const Problem& problem, const Tiling& tiling) {
  std::vector<gpu::Block> blocks;
  if (problem.sequences.size() == 1) return blocks;
  const bool keys = by_key(tiling.role);
  for (const Sequence& sequence : problem.sequences) {
    const Range own = keys ? sequence.keys : sequence.queries;
    for (Index first = own.begin; first < own.end; first += tiling.rows)
      blocks.push_back(block_of(sequence, first));
  }
  // The longest start first.
  std::ranges::stable_sort(blocks, std::greater{}, [keys](const gpu::Block& b) {
    return keys ? b.query_end - b.query_begin : b.key_end - b.key_begin;
  });
  return blocks;
}

// Along a dimension in which the mask is broadcast, so is its cover.
Strided cover_of(const AttentionCall& call, int m, const Tiling& tiling,
                 std::optional<Temporary>& memory) {
  const bool keys = by_key(tiling.role);
  const Strided mask = call.mask(m);
  const bool is_sparse = m == 0 && call.problem.block_map;
  gpu::CoverArgs args{};
  args.rows = is_sparse || mask.view.row_stride ? call.problem.queries() : 1;
  args.cols = is_sparse || mask.view.col_stride ? call.problem.keys() : 1;
  args.tile_rows = keys ? tiling.side : tiling.rows;
  args.tile_cols = keys ? tiling.rows : tiling.side;
  const Index down = ceil_div(args.rows, args.tile_rows),
              across = ceil_div(args.cols, args.tile_cols);
  memory.emplace(call.device, mask.slices() * down * across * sizeof(int));

  Launch launch(call.device);
  args.views[0] = mask.by_slice().read_by(launch);
  args.pool = call.pool(launch);
  args.cover = launch.writes(memory->data());
  launch.run({"attention_cover", flavour_of(compute_for(call.dtype)), {int(mask.dtype), is_sparse}},
             args, mask.slices() * down * across, 64.0 * tiling.rows * tiling.side);
  Strided cover = mask.dense_like(memory->data(), DType::kFloat32, down, across);
  cover.view.row_stride *= args.rows > 1;
  cover.view.col_stride *= args.cols > 1;
  return cover;
}

}  // namespace

AttentionCall::AttentionCall(Device& device, const Problem& given)
    : device(device),
      problem(checked(given)),
      dtype(problem.dtype()),
      query_(device, Strided(problem.query), false),
      key_(device, Strided(problem.key), false),
      value_(device, Strided(problem.value), false),
      seeds_(device, several_seeds(problem)),
      pages_(device,
             std::vector<int>(problem.pages.first_rows.begin(), problem.pages.first_rows.end())) {}

gpu::AttentionArgs AttentionCall::describe(Launch& launch) const {
  gpu::AttentionArgs args{};
  args.views[gpu::kQuery] = query_.read_by(launch);
  args.views[gpu::kKey] = key_.read_by(launch);
  args.views[gpu::kValue] = value_.read_by(launch);
  for (int m = 0; m < kMasks; ++m) args.views[gpu::kMask + m] = mask(m).read_by(launch);
  args.pool = pool(launch);
  args.pages = launch.reads(pages_.data());
  if (problem.pages) args.page_size = divisor(problem.pages.size);
  args.views[gpu::kSinkView] = Strided(problem.sinks).read_by(launch);
  args.views[gpu::kSlopes] = Strided(problem.slopes).read_by(launch);
  args.views[gpu::kSlopes].col_stride = 0;
  const Compute compute = compute_for(dtype);
  args.dropout = vulkan::describe(problem.dropout, compute, launch.reads(seeds_.data()));
  args.scale = number(compute, problem.scale);
  args.softcap = number(compute, problem.softcap);
  const Band& band = problem.sequences[0].band;
  args.whole = block_of(problem.sequences[0], 0);
  args.left = std::min(band.left, 3 * kLongest);
  args.right = std::min(band.right, 3 * kLongest);
  args.query_step = band.step;
  args.heads = problem.heads;
  args.queries = problem.queries();
  args.keys = problem.keys();
  args.key_width = problem.key_width();
  args.value_width = problem.value_width();
  args.keeps_result = problem.keeps_result();
  args.members = 1;
  args.key_sample = kKeySample;
  return args;
}

int AttentionCall::options() const {
  int bits = bool(problem.dropout) * gpu::kDropout | (problem.softcap != 0) * gpu::kSoftcap |
             bool(problem.slopes) * gpu::kAlibi | problem.may_hide() * gpu::kHides;
  for (int m = 0; m < kMasks; ++m) {
    if (problem.masks[m] && problem.keys() > 0)
      bits |= (int(problem.masks[m].layout().dtype) + 1) << (gpu::kMaskOptions + 4 * m);
  }
  return bits;
}

int AttentionCall::lookups() const {
  return bool(problem.block_map) * gpu::kSparse | bool(problem.pages) * gpu::kPaged;
}

Strided AttentionCall::mask(int m) const {
  return Strided(m == 0 && problem.block_map ? problem.block_map : problem.masks[m]);
}

gpu::Pool AttentionCall::pool(Launch& launch) const {
  static_assert(kMaskBlock == gpu::kPoolSide && kHiddenBlock == gpu::kHiddenEntry &&
                kKeptBlock == gpu::kKeptEntry);
  if (!problem.block_map) return {};
  const Matrix& blocks = problem.masks[0].layout();
  return {launch.reads(blocks.data), gpu::uint(blocks.rows / kMaskBlock - 1), 0};
}

Index AttentionCall::tiles(const Tiling& tiling) const {
  const Band& band = problem.sequences[0].band;
  const bool keys = by_key(tiling.role);
  // On a mask's grid, the first tile may start before the band does.
  const Index reach = band.step == 0 && keys ? problem.queries()
                                             : band.left + band.right + tiling.rows + tiling.side;
  return ceil_div(std::min(problem.longest(!keys), reach), tiling.side);
}

int AttentionCall::result_options() const {
  return Strided(problem.out).is_aligned(4) && Strided(problem.state).is_aligned(2)
             ? gpu::kWideResults
             : 0;
}

void AttentionCall::run_rows(Launch& launch, int role, gpu::AttentionArgs args) const {
  Tiling t;
  t.type = int(dtype);
  t.role = role;
  t.options = result_options();
  if (role == gpu::kFindBusy)
    return launch.run(t.shader("attention_rows"), args, args.heads, 64.0 * args.queries);
  const Index rows = gpu::kThreads / (args.column_lanes * args.split_lanes);
  const Index heads = std::max<Index>(rows / args.queries, 1);
  launch.run(t.shader("attention_rows"), args,
             ceil_div(args.heads, heads) * ceil_div(args.queries, rows),
             64.0 * rows * (args.slots + 2) * (args.value_width + 4));
}

Blocks::Blocks(const AttentionCall& call, const Tiling& tiling)
    : count_(count(call, tiling)), table_(call.device, packed_blocks(call.problem, tiling)) {
  for (int m = 0; m < kMasks; ++m) {
    if (call.mask(m)) covers_[m] = cover_of(call, m, tiling, cover_memory_[m]);
  }
}

Index Blocks::count(const AttentionCall& call, const Tiling& tiling) {
  Index blocks = 0;
  for (const Sequence& s : call.problem.sequences)
    blocks += ceil_div((by_key(tiling.role) ? s.keys : s.queries).size(), tiling.rows);
  return blocks;
}

void Blocks::describe(Launch& launch, gpu::AttentionArgs& args) const {
  args.blocks = launch.reads(table_.data());
  args.block_count = count_;
  for (int m = 0; m < kMasks; ++m) args.views[gpu::kCover + m] = covers_[m].read_by(launch);
}

}  // namespace flash::vulkan
