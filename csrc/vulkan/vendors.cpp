#include "vulkan/vendors.h"

#include "vulkan/shaders/tiled_interface.h"

namespace flash::vulkan {
namespace {

// Intel before Xe2, which has no subgroups of 8, emulates its matrix units or gains nothing from
// them. AMD's own drivers offer them on chips that have none.
bool has_fast_matrices(const Chip& chip) {
  if (chip.vendor == kIntel) return chip.least_subgroup >= 16;
  return chip.vendor != kAmd || chip.is_mesa || chip.has_mixed_sign_dot;
}

void set_budgets(Limits& limits, const Chip& chip) {
  if (chip.vendor == kNvidia || limits.kind == DeviceKind::kSoftware) {
    limits.budget = limits.backward_budget = {255, 384};
  } else if (chip.vendor == kAmd) {  // on large RDNA 3 chips, 8 waves per SIMD and 6
    limits.budget = {192, 128};
    limits.backward_budget = {240, 168};
  } else if (chip.vendor == kApple) {  // of 128, its emulated shuffles take the rest
    limits.budget = limits.backward_budget = {96, 128};
  } else if (chip.vendor == kIntel && chip.least_subgroup >= 16) {  // Xe2 has twice the others' 64
    limits.budget = limits.backward_budget = {128, 128};
  }
}

std::optional<MatrixLayout> likely_layout(const Limits& limits, const Chip& chip) {
  const auto shape = limits.float16_matrix ? limits.float16_matrix : limits.bfloat16_matrix;
  if (!shape || shape->n != shape->k) return std::nullopt;
  if (chip.vendor == kNvidia) {
    // NVIDIA's compiler is known to go wrong with attention on Turing's matrix units.
    if (chip.warps_per_multiprocessor == 32) return std::nullopt;
    return MatrixLayout{4, 2, 1, false, gpu::kInPlace};
  }
  if (chip.vendor == kAmd && shape->m == shape->k) {
    if (chip.has_float8) return MatrixLayout{16, 1, 8, true, gpu::kInPlace};
    return MatrixLayout{16, 1, 1, true, gpu::kSwapHalves};
  }
  if (limits.subgroup != shape->n) return std::nullopt;
  return MatrixLayout{shape->n, 1, 1, false, gpu::kInPlace};
}

}  // namespace

Limits with_vendor_rules(Limits limits, const Chip& chip) {
  limits.subgroup =
      std::clamp(chip.vendor == kIntel ? 16 : 32, chip.least_subgroup, chip.most_subgroup);
  // Only NVIDIA and AMD say how many there are.
  if (limits.multiprocessors == 0)
    limits.multiprocessors = limits.kind == DeviceKind::kDiscrete ? 32 : 8;
  if (!has_fast_matrices(chip)) limits.float16_matrix = limits.bfloat16_matrix = std::nullopt;
  limits.layout = likely_layout(limits, chip);
  limits.turns_tiles = chip.vendor != kNvidia;
  set_budgets(limits, chip);
  // Watchdogs allow about two seconds. A multiprocessor of a discrete GPU takes about 20 ms for
  // its share of this. An integrated one gets less, since it also draws the desktop.
  limits.work_per_submission =
      limits.multiprocessors * (limits.kind == DeviceKind::kIntegrated ? 2.5e8 : 2e9);
  limits.chained_elements = limits.kind == DeviceKind::kSoftware ? 1 << 11 : 1 << 14;
  return limits;
}

std::vector<MatrixLayout> layouts_to_try(const Limits& limits) {
  if (!limits.layout) return {};
  MatrixLayout cautious = *limits.layout;
  cautious.handover = gpu::kThroughShared;
  return {*limits.layout, cautious};
}

}  // namespace flash::vulkan
