// What all dispatches of one attention call have in common.
#pragma once

#include "vulkan/launch/sums.h"

namespace flash::vulkan {

class AttentionCall {
 public:
  AttentionCall(Device& device, const Problem& problem);

  gpu::AttentionArgs describe(Launch& launch) const;
  // The options that the problem itself asks for.
  int options() const;
  int lookups() const;
  // A mask, or a sparse one's map, and then its pool.
  Strided mask(int m) const;
  gpu::Pool pool(Launch& launch) const;
  // The most tiles in which a block meets the rows of the other side.
  Index tiles(const Tiling& tiling) const;
  // gpu::kWideResults if the result, and its unrounded copy in the state, allow that.
  int result_options() const;
  // Runs attention_rows.slang, with the lanes that `args` names.
  void run_rows(Launch& launch, int role, gpu::AttentionArgs args) const;

  Device& device;
  const Problem& problem;
  const DType dtype;

 private:
  const Aligned query_, key_, value_;
  const Temporary seeds_, pages_;
};

// The blocks that a shader's workgroups own, and what the masks do to their tiles.
class Blocks {
 public:
  Blocks(const AttentionCall& call, const Tiling& tiling);

  static Index count(const AttentionCall& call, const Tiling& tiling);
  void describe(Launch& launch, gpu::AttentionArgs& args) const;

 private:
  Index count_;
  Temporary table_;  // only for packed sequences
  std::optional<Temporary> cover_memory_[kMasks];
  Strided covers_[kMasks];
};

inline bool by_key(int role) { return role > gpu::kQueryGradient; }

}  // namespace flash::vulkan
