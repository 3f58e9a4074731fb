#include "cpu/schedule.h"

#include <thread>
#include <tuple>
#include <utility>

#include "core/system.h"

namespace flash::cpu {
namespace {

// Larger blocks gain nothing, and their scratch would grow with the square of the length. Their
// cells must also fit the 64 bits of `TileClassifier::leave_out`.
constexpr Index kLargestBlock = 1024;
// Several tasks per worker even out the load.
constexpr Index kTasksPerWorker = 8;

// What a core can count on keeping in its second-level cache.
constexpr Index kCachedBytes = 256 << 10;

// The smallest multiple of `step` that cuts `length` into as few blocks as `limit` does.
Index even_block(Index length, Index limit, Index step) {
  return round_up(ceil_div(length, ceil_div(length, limit)), step);
}

// As many as stay in the second-level cache, with their gradients, at the usual head sizes.
Index queries_per_block() {
  static const bool roomy = os::second_level_cache_bytes() >= 512 << 10;
  return roomy ? 512 : 256;
}

BlockSize choose_block(const Problem& problem, int workers, Index keys_per_block) {
  const Index queries = std::max<Index>(problem.longest(false), 1);
  const Index keys = std::max<Index>(problem.longest(true), 1);
  const auto requested = [](Index size, Index length) {
    return round_up(std::min({size, length, kLargestBlock}), kCell);
  };
  if (problem.block.queries) {
    return {requested(problem.block.queries, queries), requested(problem.block.keys, keys)};
  }
  // Tasks below a panel fill no register tile, so they are only made for idle workers.
  const auto tasks = [&](Index limit) {
    return problem.heads * ceil_div(problem.queries(), limit);
  };
  constexpr Index kUsualWidth = 256;
  Index limit = queries_per_block();
  for (Index width = problem.key_width(); width > kUsualWidth && limit > 2 * kPanel; width /= 2)
    limit /= 2;
  // Small blocks stage their keys more often, which only uneven shares make worthwhile.
  const Index least = problem.heads % workers == 0 ? 4 * kPanel : kPanel;
  while (workers > 1 && limit > least && tasks(limit) < kTasksPerWorker * workers) limit /= 2;
  while (limit > kCell && tasks(limit) < workers) limit /= 2;
  return {std::min(even_block(queries, limit, std::min(limit, kPanel)), round_up(queries, kCell)),
          even_block(keys, keys_per_block, kCell)};
}

// Few queries are bound by reading keys and values, and cost about what a cell's worth does.
double work_of(const Problem& problem) {
  double scores = 0;
  for (const Sequence& sequence : problem.sequences) {
    scores += 1.0 * round_up(sequence.queries.size(), kCell) * sequence.keys.size();
  }
  constexpr double kToStartATask = 1 << 13;
  const double per_score = problem.key_width() + problem.value_width() + kCell;
  return problem.heads * (scores * per_score + kToStartATask * problem.sequences.size());
}

// A sequence with no queries still gets a block, which zeroes its keys' gradients.
std::vector<Task> list_blocks(const Problem& problem, Index size) {
  std::vector<Task> blocks;
  for (const Sequence& sequence : problem.sequences) {
    for (Index i = std::max<Index>(1, ceil_div(sequence.queries.size(), size)); i-- > 0;) {
      const Range queries = sequence.queries.piece(sequence.queries.begin + i * size, size);
      Range keys = sequence.keys_seen_by(queries);
      keys.begin -= (keys.begin - sequence.keys.begin) % kCell;
      if (keys.empty() || queries.empty()) keys = {sequence.keys.begin, sequence.keys.begin};
      blocks.push_back({0, &sequence, queries, keys});
    }
  }
  // Within a sequence the last queries stay first: under the causal rule they take longest.
  std::ranges::stable_sort(blocks, std::greater{}, [](const Task& task) {
    return task.sequence->queries.size() * task.sequence->keys.size();
  });
  return blocks;
}

}  // namespace

Schedule::Schedule(const Problem& problem, const Threads& threads, Index keys_per_block)
    : problem_(problem),
      workers_(threads.useful_for(work_of(problem))),
      block_(choose_block(problem, workers_, keys_per_block)),
      blocks_(list_blocks(problem, block_.queries)) {
  for (int m = 0; m < kMasks; ++m) {
    const Operand* map = m == 0 && problem.block_map ? &problem.block_map : nullptr;
    MaskSummary& mask = masks_[m] = MaskSummary(problem.masks[m], problem.sequences[0].band, map);
    if (mask.parts() == 0) continue;
    const int scanners = threads.useful_for(4.0 * mask.elements());
    TaskQueue parts(mask.parts(), scanners);
    threads.run(scanners, [&](int w) { parts.drain(w, [&](Index part) { mask.scan(part); }); });
  }
}

double Schedule::input_bytes() const {
  double bytes = 0;
  for (const Operand* operand : {&problem_.query, &problem_.key, &problem_.value}) {
    const Matrix& slice = operand->layout();
    bytes += 1.0 * operand->slices() * slice.rows * slice.cols * size_of(slice.dtype);
  }
  return bytes;
}

bool Schedule::fits_in_cache() const { return input_bytes() <= 4 * kCachedBytes * workers_; }

// With little arithmetic for each byte, a core that reads in order does best by itself.
bool Schedule::gains_by_prefetching() const {
  const auto is_dense = [](const Matrix& m) { return m.row_stride == m.cols && m.col_stride == 1; };
  if (fits_in_cache()) return false;
  if (problem_.pages || !is_dense(problem_.key.layout()) || !is_dense(problem_.value.layout()))
    return true;
  const double per_word = 4.0 * problem_.longest(false) / size_of(problem_.dtype());
  return per_word > (input_bytes() > kLastLevelBytes ? 1 : 4);
}

Task Schedule::task_of(const Task& block, Index head) const {
  Task task{head, block.sequence, block.queries, block.keys};
  if (problem_.masks[0] || problem_.masks[1])
    task.keys = classifier(task).visible_keys(task.queries, task.keys);
  return task;
}

ForwardSchedule::ForwardSchedule(const Problem& problem, const Threads& threads,
                                 Index keys_per_block)
    : Schedule(problem, threads, keys_per_block) {
  constexpr Index kLeastKeys = 256;
  if (problem.weights) return;  // which need all of a row's keys in one place
  choose_bundle();
  const Index keys = blocks_[0].keys.size(), blocks = tasks();
  const bool is_uneven = batches() % workers_ != 0 || (group_ > 1 && blocks_.size() > 1);
  if (block_.queries <= kPanel && workers_ > 1 && is_uneven) {
    splits_ = ceil_div(kTasksPerWorker * workers_, batches());
  }
  if (group_ == 1 && block_.queries <= kCell && std::ssize(blocks_) == 1 && problem.group() > 1) {
    const Index row_bytes =
        (problem.key_width() + problem.value_width()) * size_of(problem.dtype());
    splits_ = std::max(splits_, ceil_div(keys * row_bytes, kCachedBytes));
    if (problem.heads % problem.group() == 0) group_ = problem.group();
  }
  splits_ = std::max<Index>(1, std::min(splits_, keys / kLeastKeys));
  if (splits_ > 1) finished_ = std::vector<std::atomic<Index>>(blocks);
  workers_ = static_cast<int>(std::min<Index>(batches(), workers_));
}

void ForwardSchedule::choose_bundle() {
  constexpr Index kRunBytes = 4096, kMostHeads = 64;
  if (block_.queries > kCell || problem_.block.queries || fits_in_cache()) return;
  const Index group = problem_.group(), size = size_of(problem_.dtype());
  const auto follows = [&](const Operand& operand, Index n) {
    const Matrix first = operand.at(0);
    return first.col_stride == 1 &&
           operand.at(n * group).data == first.data + n * first.cols * size;
  };
  for (Index n = 2; n * group <= problem_.heads && n * problem_.key_width() * size <= kRunBytes;
       ++n) {
    if (!follows(problem_.key, n - 1) || !follows(problem_.value, n - 1)) break;
    if (problem_.heads % (n * group) == 0 && n * group <= kMostHeads) bundle_ = {n * group, n};
  }
  group_ = tasks_per_batch_ = bundle_.heads;
  const Index token_bytes =
      bundle_.key_heads * (problem_.key_width() + problem_.value_width()) * size;
  if (group_ > 1) block_.keys = std::min(block_.keys, round_up(kCachedBytes / token_bytes, kCell));
}

ForwardTask ForwardSchedule::task(Index index) const {
  if (splits_ == 1 && blocks_.size() == 1) return {task_of(blocks_[0], index), index, 0};
  const Index split = index / group_ % splits_, rest = index / group_ / splits_;
  const Index count = std::ssize(blocks_), head = rest / count * group_ + index % group_;
  ForwardTask task{task_of(blocks_[rest % count], head), head * count + rest % count, split};
  const Index share = round_up(ceil_div(task.keys.size(), splits_), kCell);
  task.keys = task.keys.piece(task.keys.begin + split * share, share);
  return task;
}

bool ForwardSchedule::finish_split(const ForwardTask& task) {
  return finished_[task.block].fetch_add(1, std::memory_order_acq_rel) == splits_ - 1;
}

BackwardSchedule::BackwardSchedule(const Problem& problem, const Gradients& gradients,
                                   const Threads& threads, Index keys_per_block)
    : Schedule(problem, threads, keys_per_block),
      progress_(tasks()),
      chains_(gradients.key.slices() * std::ssize(problem.sequences)) {
  workers_ = static_cast<int>(std::min<Index>(tasks(), workers_));
  list_tasks(gradients.key);
  if (tasks() > chains_ && problem.dtype() != compute_type(problem.dtype())) {
    buffered_lanes_ = std::min<Index>(chains_, workers_);
    longest_keys_ = problem.longest(true);
    order_by(0, buffered_lanes_, [](const BackwardTask& task) { return task.lane; });
  } else if (tasks() > chains_) {
    order_by(0, chains_, [](const BackwardTask& task) { return task.chain; });
  }
  for (int b = 0; b < kBiases; ++b) {
    const Operand& bias = gradients.biases[b];
    if (!bias) continue;
    const Index blocks = bias.layout().row_stride ? ceil_div(problem.queries(), block_.queries) : 1;
    order_by(1 + b, bias.slices() * blocks, [&](const Task& task) {
      return bias.slice_of(task.head) * blocks + task.queries.begin / block_.queries % blocks;
    });
  }
}

// Interleaves as many chains as there are workers, so that tasks which run together seldom wait.
void BackwardSchedule::list_tasks(const Operand& key_gradient) {
  std::vector<Index> length(chains_);
  tasks_.reserve(tasks());
  for (Index head = 0; head < problem_.heads; ++head) {
    Index chain = key_gradient.slice_of(head);
    for (const Task& block : blocks_) {
      if (&block != blocks_.data() && block.sequence != (&block)[-1].sequence) {
        chain += key_gradient.slices();
      }
      BackwardTask& task = tasks_.emplace_back(
          BackwardTask{task_of(block, head), chain, length[chain]++, true, chain % workers_, {}});
      task.after.fill(-1);
    }
  }
  if (tasks() == chains_) return;
  for (BackwardTask& task : tasks_) task.closes_chain = task.link + 1 == length[task.chain];
  std::ranges::sort(tasks_, {}, [](const BackwardTask& task) {
    return std::tuple(task.chain - task.lane, task.link, task.lane);
  });
}

template <class Region>
void BackwardSchedule::order_by(int output, Index regions, Region region_of) {
  std::vector<Index> last_writer(regions, -1);
  for (Index i = 0; i < tasks(); ++i) {
    tasks_[i].after[output] = std::exchange(last_writer[region_of(tasks_[i])], i);
    ordered_ |= tasks_[i].after[output] >= 0;
  }
}

// Progress counts from the start of a sequence, as do the rows of a lane's buffer.
void BackwardSchedule::await_turn(Index task, Index key_end) const {
  if (key_end != kAllKeys) key_end -= tasks_[task].sequence->keys.begin;
  for (const Index other : tasks_[task].after) {
    while (other >= 0 && progress_[other].load(std::memory_order_acquire) < key_end) {
      std::this_thread::yield();
    }
  }
}

void BackwardSchedule::finish_turn(Index task, Index key_end) {
  if (!ordered_) return;
  if (key_end != kAllKeys) key_end -= tasks_[task].sequence->keys.begin;
  progress_[task].store(key_end, std::memory_order_release);
}

}  // namespace flash::cpu
