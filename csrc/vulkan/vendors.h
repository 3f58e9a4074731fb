// What Vulkan does not report: each vendor's registers, real matrix units and their layouts.
#pragma once

#include <vector>

#include "vulkan/device_limits.h"

namespace flash::vulkan {

constexpr std::uint32_t kAmd = 0x1002, kNvidia = 0x10DE, kIntel = 0x8086, kApple = 0x106B;

// The reported facts that tell a vendor's generations apart.
struct Chip {
  std::uint32_t vendor = 0;  // its PCI number
  bool is_mesa = false;
  int least_subgroup = 0, most_subgroup = 0;
  int warps_per_multiprocessor = 0;  // NVIDIA: 32 on Turing alone
  bool has_mixed_sign_dot = false;   // AMD: from RDNA 3 on
  bool has_float8 = false;           // AMD: from RDNA 4 on
};

// Completes limits that hold what the device reported, and takes away matrix units that are slow.
Limits with_vendor_rules(Limits reported, const Chip& chip);

// The layouts to try for `limits.layout`, the fastest first.
std::vector<MatrixLayout> layouts_to_try(const Limits& limits);

}  // namespace flash::vulkan
