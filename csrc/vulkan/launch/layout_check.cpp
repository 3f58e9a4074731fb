#include "vulkan/launch/launch.h"
#include "vulkan/tiling/tiling.h"
#include "vulkan/vendors.h"

namespace flash::vulkan {
namespace {

bool driver_has(Device& device, MatrixLayout layout, DType dtype) {
  const auto shape = device.limits().matrix_for(dtype);
  if (!shape) return true;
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
  int failed = 0;
  device.download(&failed, flag.data(), sizeof failed);
  return !failed;
}

}  // namespace

std::optional<MatrixLayout> working_layout(Device& device) {
  for (const MatrixLayout layout : layouts_to_try(device.limits())) {
    if (driver_has(device, layout, DType::kFloat16) && driver_has(device, layout, DType::kBFloat16))
      return layout;
  }
  return std::nullopt;
}

}  // namespace flash::vulkan
