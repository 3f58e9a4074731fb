#include "cpu/schedule.h"

#include <utility>
#include <thread>

namespace flash::cpu {
namespace {

// Larger blocks gain nothing, and their scratch would grow with the square of the length.
constexpr Index kLargestBlock = 1024;

// The smallest multiple of `step` that cuts `length` into as few blocks as `limit` does.
Index even_block(Index length, Index limit, Index step) {
  return round_up(ceil_div(length, ceil_div(length, limit)), step);
}

BlockSize choose_block(const Problem& problem, int workers, BlockSize preferred) {
  const Index queries = std::max<Index>(problem.queries(), 1);
  const Index keys = std::max<Index>(problem.keys(), 1);
  const auto requested = [](Index size, Index length) {
    return round_up(std::min({size, length, kLargestBlock}), kCell);
  };
  if (problem.block.queries) {
    return {requested(problem.block.queries, queries), requested(problem.block.keys, keys)};
  }
  // Several tasks per worker even out the load, but tasks below a panel fill no register tile.
  const auto tasks = [&](Index limit) { return problem.heads * ceil_div(queries, limit); };
  Index limit = preferred.queries;
  while (workers > 1 && limit > kPanel && tasks(limit) < 8 * workers) limit /= 2;
  while (limit > kCell && tasks(limit) < workers) limit /= 2;
  return {std::min(even_block(queries, limit, std::min(limit, kPanel)), round_up(queries, kCell)),
          even_block(keys, preferred.keys, kCell)};
}

// Few queries are bound by reading keys and values, and cost about what a cell's worth does.
double work_of(const Problem& problem) {
  return static_cast<double>(problem.heads) * round_up(problem.queries(), kCell) * problem.keys() *
         (problem.key_width() + problem.value_width() + kCell);
}

}  // namespace

Schedule::Schedule(const Problem& problem, const Threads& threads, BlockSize preferred)
    : problem_(problem),
      workers_(threads.useful_for(work_of(problem))),
      block_(choose_block(problem, workers_, preferred)),
      blocks_per_head_(std::max<Index>(1, ceil_div(problem.queries(), block_.queries))) {
  workers_ = static_cast<int>(std::clamp<Index>(tasks(), 1, workers_));
  for (int m = 0; m < kMasks; ++m) {
    MaskSummary& mask = masks_[m] = MaskSummary(problem.masks[m]);
    if (mask.parts() == 0) continue;
    const int scanners = threads.useful_for(4.0 * mask.elements());
    TaskQueue parts(mask.parts(), TaskQueue::batch_for(mask.parts(), scanners));
    threads.run(scanners, [&](int) { parts.drain([&](Index part) { mask.scan(part); }); });
  }
}

Task Schedule::task(Index index) const {
  const Index block = blocks_per_head_ - 1 - index % blocks_per_head_;
  const Range queries{0, problem_.queries()};
  return {index / blocks_per_head_, queries.piece(block * block_.queries, block_.queries)};
}

BackwardSchedule::BackwardSchedule(const Problem& problem, const Gradients& gradients,
                                   const Threads& threads, BlockSize preferred)
    : Schedule(problem, threads, preferred), tasks_(tasks()), progress_(tasks()) {
  list_tasks(gradients.key);
  const Index chains = gradients.key.slices();
  if (problem.dtype() != compute_type(problem.dtype()) && tasks() > chains) {
    buffered_lanes_ = std::min<Index>(chains, workers_);
    order_by(0, buffered_lanes_, [](const BackwardTask& task) { return task.lane; });
  } else if (tasks() > chains) {
    order_by(0, chains, [&](const Task& task) { return gradients.key.slice_of(task.head); });
  }
  for (int m = 0; m < kMasks; ++m) {
    const Operand& mask = gradients.masks[m];
    if (!mask) continue;
    const Index blocks = mask.layout().row_stride ? blocks_per_head_ : 1;
    order_by(1 + m, mask.slices() * blocks, [&](const Task& task) {
      return mask.slice_of(task.head) * blocks + task.queries.begin / block_.queries % blocks;
    });
  }
}

// Interleaves as many chains as there are workers, so that tasks which run together seldom wait.
void BackwardSchedule::list_tasks(const Operand& key_gradient) {
  const Index chains = key_gradient.slices(), length = tasks() / chains;
  const Index lanes = length > 1 ? workers_ : 1;
  std::vector<Index> listed(chains);
  for (Index i = 0; i < tasks(); ++i) {
    const Task task = Schedule::task(i);
    const Index chain = key_gradient.slice_of(task.head), link = listed[chain]++;
    const Range wave = Range{0, chains}.piece(chain - chain % lanes, lanes);
    const Index lane = chain - wave.begin;
    BackwardTask& entry = tasks_[wave.begin * length + link * wave.size() + lane];
    entry = {task, link == 0, link == length - 1, lane, {}};
    entry.after.fill(-1);
  }
}

template <class Region>
void BackwardSchedule::order_by(int output, Index regions, Region region_of) {
  std::vector<Index> last_writer(regions, -1);
  for (Index i = 0; i < tasks(); ++i) {
    tasks_[i].after[output] = std::exchange(last_writer[region_of(tasks_[i])], i);
    ordered_ |= tasks_[i].after[output] >= 0;
  }
}

void BackwardSchedule::await_turn(Index task, Index key_end) const {
  for (const Index other : tasks_[task].after) {
    while (other >= 0 && progress_[other].load(std::memory_order_acquire) < key_end) {
      std::this_thread::yield();
    }
  }
}

void BackwardSchedule::finish_turn(Index task, Index key_end) {
  if (ordered_) progress_[task].store(key_end, std::memory_order_release);
}

}  // namespace flash::cpu
