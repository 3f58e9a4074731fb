#include "vulkan/launch/launch.h"
#include "vulkan/tiling/tiling.h"
#include "vulkan/vendors.h"

namespace flash::vulkan {
namespace {

int faults_of(Device& device, MatrixLayout layout, DType dtype) {
  const auto shape = device.limits().matrix_for(dtype);
  if (!shape) return 0;
  Tiling t;
  t.type = int(dtype);
  t.threads = t.subgroup = device.limits().subgroup;
  t.use(*shape);
  t.use(layout);
  t.shared = t.slots(t.k, t.k, false);
  t.pieces = 1;

  const Temporary flag(device, std::vector<int>{0});
  Launch launch(device);
  gpu::MatmulArgs args{};
  args.partials = launch.writes(flag.data());
  args.alpha = number(Compute::kFloat32, 1);  // which keeps the compiler from doing the rounding
  launch.run(t.shader("layout_check"), args, 1, 1);
  int faults = 0;
  device.download(&faults, flag.data(), sizeof faults);
  return faults;
}

}  // namespace

Limits checked_limits(Device& device) {
  Limits limits = device.limits();
  std::vector<MatrixLayout> layouts = layouts_to_try(limits);
  for (const auto& [dtype, shape] : {std::pair(DType::kFloat16, &limits.float16_matrix),
                                     std::pair(DType::kBFloat16, &limits.bfloat16_matrix)}) {
    if (!*shape) continue;
    // Any layout will do to try the rounding, which matmul relies on too.
    const MatrixLayout any{std::min((*shape)->n, limits.subgroup), 1, 1, false, gpu::kInPlace};
    int faults = 0;
    while ((faults = faults_of(device, layouts.empty() ? any : layouts[0], dtype)) ==
               gpu::kWrongLayout &&
           !layouts.empty()) {
      layouts.erase(layouts.begin());
    }
    if (faults & gpu::kWrongRounding) shape->reset();
  }
  limits.layout = layouts.empty() ? std::nullopt : std::optional(layouts[0]);
  return limits;
}

}  // namespace flash::vulkan
