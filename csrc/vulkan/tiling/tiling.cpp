#include "vulkan/tiling/tiling.h"

namespace flash::vulkan {

Shader Tiling::shader(std::string_view name) const {
  const std::string_view matrix = dtype() == DType::kFloat16 ? "float16_matrix" : "bfloat16_matrix";
  return {name, uses_matrices() ? matrix : flavour_of(compute_for(dtype())),
          std::bit_cast<decltype(Shader::constants)>(*this), subgroup > 0};
}

void Tiling::use(MatrixLayout layout) {
  n_lanes = layout.n_lanes;
  n_run = layout.n_run;
  m_run = layout.m_run;
  transposed = layout.transposed;
  handover = layout.handover;
}

int Tiling::slots(int lines, int width, bool turned) const {
  if (!uses_matrices()) return gpu::plainSlots(lines, width);
  return turned ? gpu::matrixSlots(width, lines) : gpu::matrixSlots(lines, width);
}

int Tiling::pieces_of(int lines, int width, bool turned) const {
  const int at_once = turned ? 2 : 1;
  return at_once * ceil_div(lines * width, at_once * piece() * threads);
}

}  // namespace flash::vulkan
