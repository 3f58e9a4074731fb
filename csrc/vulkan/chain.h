// Small elementwise steps that share one dispatch.
//
// Thread i takes element i of each step in turn, with no barrier between steps. So a step may join
// a chain if, wherever it meets an earlier step's memory, the same thread meets it in both.
#pragma once

#include <span>

#include "core/small_vector.h"
#include "vulkan/queue.h"

namespace flash::vulkan {

// The memory of one operand, and which element of it each thread takes.
struct Footprint {
  struct Axis {
    Index size, stride;  // the stride is in bytes
    bool operator==(const Axis&) const = default;
  };

  Footprint() = default;
  // `sizes` and `strides` count elements, innermost first.
  Footprint(VkDeviceAddress address, Index element_bytes, std::span<const Index> sizes,
            const Index* strides, bool writes, bool is_indirect);

  Access access{};
  bool is_indirect = false;  // reached through indices, and so anywhere in its block
  Index element_bytes = 0;
  // Merged wherever possible, so that equal orders compare equal. The unused ones are zero.
  std::array<Axis, gpu::kRank> axes{};
};

class Chain {
 public:
  explicit Chain(std::string_view flavour) : shader_{"elementwise", flavour, {}, false, "_chain"} {}

  bool is_empty() const { return args_.link_count == 0; }
  bool conflicts_with(const Access& access) const;
  bool can_take(std::span<const Footprint> uses) const;
  void add(const gpu::Link& link, std::span<const Footprint> uses);

  // Calls `record(shader, arguments, accesses, groups, work)`, and leaves the chain empty.
  template <class Record>
  void hand_over(Record record) {
    const Index links = args_.link_count, groups = ceil_div(longest_, gpu::kThreads);
    const std::size_t bytes = offsetof(gpu::ChainArgs, links) + links * sizeof(gpu::Link);
    record(shader_, std::as_bytes(std::span(&args_, 1)).first(bytes),
           std::span<const Access>(accesses_), groups, links * gpu::kThreads * kWorkPerStep);
    args_.link_count = longest_ = 0;
    uses_.clear();
    accesses_.clear();
  }

 private:
  static_assert(sizeof(gpu::ChainArgs) <= Queue::kMostArgumentBytes);
  static constexpr double kWorkPerStep = 256;

  Shader shader_;
  gpu::ChainArgs args_{};
  Index longest_ = 0;
  std::vector<Footprint> uses_;
  std::vector<Access> accesses_;  // those of `uses_`
};

}  // namespace flash::vulkan
