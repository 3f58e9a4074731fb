#include "vulkan/chain.h"

#include <numeric>

namespace flash::vulkan {
namespace {

// Whether each element that both touch is touched by one thread, the same in both.
bool coincide(const Footprint& a, const Footprint& b) {
  const auto repeats = [](Footprint::Axis axis) { return axis.size > 1 && axis.stride == 0; };
  return a.access.begin == b.access.begin && a.element_bytes == b.element_bytes &&
         a.axes == b.axes && std::ranges::none_of(a.axes, repeats);
}

// Whether they take different parts of each period, as the parts of a concatenation do.
bool interleave(const Footprint& a, const Footprint& b) {
  const auto run_of = [](const Footprint& f) {
    return f.axes[0].stride == f.element_bytes ? f.axes[0].size * f.element_bytes : f.element_bytes;
  };
  Index period = 0;
  for (const Footprint* f : {&a, &b}) {
    for (int d = f->axes[0].stride == f->element_bytes; d < gpu::kRank; ++d)
      period = std::gcd(period, f->axes[d].stride);
  }
  if (period == 0) return false;
  const Index distance = (Index(b.access.begin - a.access.begin) % period + period) % period;
  return distance >= run_of(a) && distance + run_of(b) <= period;
}

}  // namespace

Footprint::Footprint(VkDeviceAddress address, Index element_bytes, std::span<const Index> sizes,
                     const Index* strides, bool writes, bool is_indirect)
    : access{address, address + element_bytes, writes},
      is_indirect(is_indirect),
      element_bytes(element_bytes) {
  int used = 0;
  for (const Index size : sizes) {
    const Index stride = *strides++ * element_bytes;
    if (size == 1) continue;
    access.end += (size - 1) * stride;
    if (used > 0 && axes[used - 1].size * axes[used - 1].stride == stride)
      axes[used - 1].size *= size;
    else
      axes[used++] = {size, stride};
  }
}

bool Chain::conflicts_with(const Access& access) const {
  return std::ranges::any_of(accesses_,
                             [&](const Access& own) { return own.conflicts_with(access); });
}

bool Chain::can_take(std::span<const Footprint> uses) const {
  if (args_.link_count == gpu::kLinks) return false;
  for (const Footprint& now : uses) {
    for (const Footprint& then : uses_) {
      if (!now.access.conflicts_with(then.access)) continue;
      if (now.is_indirect || then.is_indirect || !(coincide(now, then) || interleave(now, then)))
        return false;
    }
  }
  return true;
}

void Chain::add(const gpu::Link& link, std::span<const Footprint> uses) {
  args_.links[args_.link_count++] = link;
  longest_ = std::max<Index>(longest_, link.segment.count);
  for (const Footprint& use : uses) {
    uses_.push_back(use);
    accesses_.push_back(use.access);
  }
}

}  // namespace flash::vulkan
