// The shapes of attention_forward.slang and attention_backward.slang.
#include <algorithm>
#include <iterator>
#include <tuple>

#include "vulkan/tiling/tiling.h"

namespace flash::vulkan {
namespace {

constexpr int kMostRows = 256, kJoint = gpu::kKeyGradient | gpu::kValueGradient;

bool has(const Tiling& t, int options) { return t.options & options; }
bool computes(const Tiling& t, int gradients) { return t.role & gradients; }
bool is_masked(const Tiling& t) { return t.options >> gpu::kMaskOptions != 0; }
bool is_compact(const Tiling& t) { return t.handover == gpu::kSwapHalves && has(t, gpu::kFrugal); }
int fragment_rows(const Tiling& t) { return t.transposed ? t.n : t.m; }
// The threads that share a team's rows.
int span(const Tiling& t) { return t.flow == gpu::kDirect ? t.subgroup : t.team; }

// An estimate, fitted to what Mesa's compilers report for AMD's, NVIDIA's and Apple's chips.
int registers_of(const Tiling& t) {
  const bool forward = t.role == gpu::kForward;
  const int own_width = t.flow == gpu::kChunked || forward || t.role == gpu::kValueGradient
                            ? t.key_width
                            : t.key_width + t.value_width;
  const int sum_width = computes(t, gpu::kQueryGradient | gpu::kKeyGradient) * t.key_width +
                        (forward || computes(t, gpu::kValueGradient)) * t.value_width;
  const int factor_words = t.uses_matrices() && t.handover != gpu::kSwapHalves ? 1 : 2;  // halves
  const int own_words = is_compact(t) ? 1 : factor_words;
  const int resident = t.team_rows * (own_width * own_words / 2 + sum_width) / t.team;

  const int score_sets = (forward || t.role == gpu::kValueGradient ? 1 : 2) +
                         (t.role == gpu::kMaskGradient) + (!forward && has(t, gpu::kSoftcap));
  const int each = t.team_rows * t.part / span(t);
  const int scores = each * score_sets + each * (3 * is_masked(t) + has(t, gpu::kAlibi)) / 2;
  const int my_rows = !t.uses_matrices()
                          ? t.team_rows
                          : t.team_rows / (t.transposed ? t.n_lanes : t.subgroup / t.n_lanes);
  const int per_row = 4 + (t.uses_matrices() ? 0 : std::bit_width(unsigned(t.team))) +
                      has(t, gpu::kDropout) + 2 * is_masked(t);
  const int loads = has(t, gpu::kFrugal) ? 16 : 32;
  const int in_flight = t.flow == gpu::kDirect ? loads : (t.role == kJoint ? 11 : 10) * t.pieces;
  const int factors =
      t.uses_matrices() ? (6 + 6 * t.team_rows / fragment_rows(t)) * factor_words : 8;
  // A large workgroup that overran its budget would halve the number that a processor holds.
  const int extras = has(t, gpu::kHides | gpu::kRagged) + has(t, gpu::kDropout);
  const int margin = !forward && t.threads > 128 ? 12 * extras : 0;
  return margin + t.words() * (resident + scores + my_rows * per_row + in_flight + factors) +
         (forward ? 0 : 12) + 4 * has(t, gpu::kRagged);
}

int shared_bytes_of(const Tiling& t) {
  if (t.flow == gpu::kDirect) return 0;
  const int per_row = (t.role > gpu::kQueryGradient) * 16 * t.words() + has(t, gpu::kDropout) * 4;
  const int handed_over = t.handover != gpu::kInPlace ? t.threads / t.subgroup * t.m * t.n : 0;
  const int votes = 4 * t.threads / t.subgroup;
  return t.shared * t.slot_bytes() + t.buffers * t.side * per_row + 2 * handed_over + votes;
}

// Fills in what follows from the choices.
Tiling completed(Tiling t) {
  const bool turned = t.turns && t.role == gpu::kForward;
  t.rows = t.threads / span(t) * t.team_rows;
  t.widest = std::max(t.key_width, t.value_width);
  t.pieces =
      std::max(t.pieces_of(t.side, t.key_width, false), t.pieces_of(t.side, t.value_width, turned));
  t.shared =
      t.buffers * (t.slots(t.side, t.key_width, false) + t.slots(t.side, t.value_width, turned));
  if (t.uses_matrices())
    t.shared = std::max(t.shared, t.threads / t.subgroup * gpu::drainSlots(fragment_rows(t), t.k));
  return t;
}

// A processor holds only whole workgroups, so large ones cannot use the backward's larger budget.
Budget budget_of(const Limits& limits, const Tiling& t) {
  return t.role == gpu::kForward || t.threads > 128 ? limits.budget : limits.backward_budget;
}

// `wanted` has the widths and the flow, and as its rows and its side the most that are useful.
std::optional<Tiling> best_shape(const Limits& limits, const Tiling& wanted, int percent) {
  const bool matrices = wanted.uses_matrices();
  // Taller teams read less shared memory for each product, and taller blocks less global memory.
  // Longer steps pass fewer barriers.
  const auto merit = [&](const Tiling& t) {
    const bool leaves_room =
        shared_bytes_of(t) <= budget_of(limits, t).shared_per_thread * t.threads;
    return std::tuple(leaves_room, -std::max(t.rows, wanted.rows), std::min(t.rows, 32),
                      t.team_rows, std::min(matrices ? t.part : t.side, 32), std::min(t.rows, 128),
                      matrices ? t.part : 0, t.side, t.buffers, -t.threads, -std::abs(t.part - 16));
  };
  const int least_rows = matrices ? fragment_rows(wanted) : 1;
  const int least_part = matrices ? wanted.k : std::max(wanted.team, 4);
  const bool unrolls_little = limits.few_shapes && (matrices || wanted.options == gpu::kAnyOptions);
  const bool is_last_resort = matrices && wanted.side < least_part;
  const int most_rows = least_rows * (unrolls_little || is_last_resort ? 1 : matrices ? 2 : 8);
  const bool has_parts = wanted.flow == gpu::kStaged && wanted.role != gpu::kMaskGradient;
  std::optional<Tiling> best;
  Tiling t = wanted;
  for (t.team_rows = least_rows; t.team_rows <= most_rows; t.team_rows *= 2)
    for (t.threads = t.subgroup; t.threads <= std::min(limits.max_threads, 256); t.threads *= 2)
      for (t.side = least_part; t.side <= std::max(wanted.side, least_part); t.side *= 2)
        for (t.part = has_parts ? least_part : t.side; t.part <= t.side; t.part *= 2)
          for (t.buffers = 1; t.buffers <= (t.flow == gpu::kStaged ? 2 : 1); ++t.buffers) {
            const Tiling shape = completed(t);
            const bool fits =
                shape.rows <= kMostRows && !(unrolls_little && shape.part > least_part) &&
                shape.side <= shape.threads && shared_bytes_of(shape) <= limits.shared_bytes &&
                (unrolls_little ||
                 100 * registers_of(shape) <= percent * budget_of(limits, t).registers);
            if (fits && (!best || merit(shape) > merit(*best))) best = shape;
          }
  return best;
}

// One subgroup, with as many of the queries as fit.
std::optional<Tiling> direct_shape(Tiling t, int registers) {
  t.flow = gpu::kDirect;
  t.threads = t.side = t.part = t.subgroup;
  t.buffers = 1;
  for (t.team_rows = t.rows; t.team_rows > 0; t.team_rows /= 2) {
    Tiling shape = completed(t);
    shape.shared = shape.pieces = 1;
    if (registers_of(shape) <= registers) return shape;
  }
  return std::nullopt;
}

void pad_widths(Tiling& t, Index key_width, Index value_width) {
  const int step = t.uses_matrices() ? 16 : std::max(4 * t.team * t.n_run, 8);
  t.key_width = round_up(std::max<Index>(key_width, 1), step);
  t.value_width = round_up(std::max<Index>(value_width, 1), step);
}

Tiling in_chunks(Tiling t, int width) {
  t.flow = gpu::kChunked;
  t.key_width = t.value_width = width;
  t.options |= gpu::kRagged;
  return t;
}

// Deals a row's columns out to a team in ordinary arithmetic. The order of a score's sum follows
// from this, so it depends on nothing in which the passes differ.
Tiling dealt(const Limits& limits, Tiling t, Index key_width, Index value_width) {
  const int registers = limits.budget.registers / t.words();
  const int liked = t.n_run > 1 ? 8 : registers > 200 ? 20 : registers > 64 ? 12 : 8;
  const int most = std::max(registers / 32 * 4, liked);  // columns for a member
  const int largest_team = std::min({t.subgroup, 16, limits.shared_bytes / 2048 / t.words()});
  const Index width = std::max(key_width, value_width);
  t.team = power_of_two(ceil_div(width, liked), 1, largest_team);
  pad_widths(t, key_width, value_width);
  const int least_bytes = 16 * t.words() * gpu::plainSlots(t.team, t.key_width + t.value_width);
  if (width <= most * t.team && least_bytes + 1024 <= limits.shared_bytes) return t;
  return in_chunks(t, 8 * t.team);
}

std::vector<Shader> candidates(const Limits& limits, const Tiling& wanted, bool is_direct) {
  const bool forward = wanted.role == gpu::kForward;
  const std::string_view name = forward ? "attention_forward" : "attention_backward";
  const bool is_joint = wanted.role == kJoint;
  std::vector<Shader> list;
  const auto add = [&](const Tiling& t) {
    add_step_downs(list, name, [&](int percent) {
      return is_direct ? direct_shape(t, limits.budget.registers * percent / 100)
                       : best_shape(limits, t, percent);
    });
  };
  add(wanted);
  if (is_joint || (wanted.flow == gpu::kChunked && !list.empty())) return list;
  if (Tiling compact = wanted; wanted.handover == gpu::kSwapHalves) {
    compact.options |= gpu::kFrugal;
    add(compact);
  }
  // One chunk fetches nothing ahead, and sums in the same order. Matrix units do so in any number.
  const int widest = std::max(wanted.key_width, wanted.value_width);
  if (!wanted.uses_matrices() && !is_direct && wanted.flow == gpu::kStaged)
    add(in_chunks(wanted, widest));
  for (int width = 128; wanted.uses_matrices() && width >= 16; width /= 2) {
    if (width < widest) add(in_chunks(wanted, width));
  }
  // Where nothing fits the budget, the smallest shape has to spill.
  for (int percent = 110; list.empty() && percent < 2000; percent += 10) {
    const auto shape = best_shape(limits, wanted, percent);
    if (shape) list.push_back(shape->shader(name));
  }
  if (list.empty()) fail("no tile shape fits this Vulkan device");
  if (wanted.uses_matrices() || is_direct) return list;
  // The smallest shape of each flow once more.
  for (std::size_t i = 0, count = list.size(); i < count; ++i) {
    Tiling rolled = Tiling::of(list[i]);
    rolled.options |= gpu::kRolled;
    if (i + 1 == count || Tiling::of(list[i + 1]).flow != rolled.flow)
      list.push_back(rolled.shader(name));
  }
  return list;
}

// See `runAttempts`. Some compilers spill least if the two attempts share their code.
std::vector<Shader> in_variants(const Limits& limits, const Tiling& t, bool is_direct) {
  std::vector<Shader> list = candidates(limits, t, is_direct);
  if (limits.few_shapes || !has(t, gpu::kHides) || t.role == gpu::kMaskGradient) return list;
  const std::size_t count = list.size();
  if (t.role != kJoint) list.push_back(list.back());
  for (std::size_t i = 0; i < count; ++i) list[i].variant = "_apart";
  return list;
}

}  // namespace

Pipelines::Choice attention_shader(Device& device, const AttentionDemand& demand) {
  const Limits& limits = device.limits();
  Tiling t;
  t.type = int(demand.dtype);
  t.role = demand.role;
  t.lookups = demand.lookups;
  t.subgroup = limits.subgroup;
  const auto matrix = limits.layout ? limits.matrix_for(demand.dtype) : std::nullopt;
  Index key_width = demand.key_width, value_width = demand.value_width;
  if (limits.few_shapes)
    key_width = value_width = power_of_two(std::max(key_width, value_width), 32, 512);

  bool is_direct = demand.role == gpu::kForward && demand.own_rows <= kFewRows &&
                   !(matrix && demand.feeds_backward);
  t.n_run = is_direct && !demand.feeds_backward ? t.piece() / 4 : 1;
  t = dealt(limits, t, key_width, value_width);
  is_direct &= t.flow != gpu::kChunked;
  if (matrix && !is_direct) {
    t.use(*matrix);
    t.use(*limits.layout);
    t.flow = gpu::kStaged;
    t.team = t.subgroup;
    t.turns = limits.turns_tiles;
    t.options = 0;
    pad_widths(t, key_width, value_width);
  }

  if (!t.uses_matrices() && limits.budget.registers <= 128) t.options |= gpu::kFrugal;
  const bool ragged = t.key_width != demand.key_width || t.value_width != demand.value_width;
  t.options |= demand.options | (ragged ? gpu::kRagged : 0);
  t.rows = power_of_two(demand.own_rows, is_direct ? 1 : 16, kMostRows);
  const auto groups = [&] { return demand.owners * ceil_div(demand.own_rows, t.rows); };
  while (t.rows > 64 && groups() < 2 * limits.multiprocessors) t.rows /= 2;
  t.side = power_of_two(demand.streamed_rows, 32, 64);
  if (limits.few_shapes) {
    const bool is_worth_it = t.role == gpu::kForward || !t.uses_matrices();
    t.options |= gpu::kHides;
    if (!is_worth_it || (t.options & ~(gpu::kPartial | gpu::kHides)) != gpu::kWideResults)
      t.options = gpu::kAnyOptions;
    t.rows = is_direct ? (t.rows == 1 ? 1 : 4) : 32;
    t.side = 16;
    // Each emulated matrix product takes a tenth of a second to compile.
    const int widest = t.role == gpu::kForward ? 128 : 32;
    if (t.uses_matrices() && t.key_width > widest) t = in_chunks(t, 32);
  }

  return device.choose(t.shader(is_direct ? "direct" : "attention"), [&] {
    std::vector<Shader> list = in_variants(limits, t, is_direct);
    // Shorter steps help where the estimate is far out: a compiler may load a whole step ahead, or
    // leave a long loop rolled and its arrays in memory.
    for (Tiling shorter = t; t.role != kJoint && !is_direct && (shorter.side /= 4) > 1;)
      std::ranges::copy(in_variants(limits, shorter, false), std::back_inserter(list));
    return list;
  });
}

}  // namespace flash::vulkan
