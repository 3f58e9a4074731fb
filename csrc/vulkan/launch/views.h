// Operands as the tiled shaders see them.
#pragma once

#include "vulkan/launch/launch.h"
#include "vulkan/shaders/tiled_interface.h"

namespace flash::vulkan {

gpu::Divisor divisor(Index value);

// One matrix per head, in device memory.
struct Strided {
  Strided() = default;
  explicit Strided(const Operand& operand);

  explicit operator bool() const { return data != nullptr; }
  Index slices() const;

  Strided transposed() const;
  // The same matrices, numbered by slice in place of by head.
  Strided by_slice() const;
  // As many matrices as this has, and for the same heads, packed one after the other.
  Strided dense_like(char* at, DType type, Index new_rows, Index new_cols) const;
  // Whether rows consist of whole, aligned runs of so many elements.
  bool is_aligned(Index run) const;
  // Whether a tile's rows can lie further apart than an offset of 32 bits reaches.
  bool is_far() const { return rows > 1 && view.row_stride * size_of(dtype) >= 1 << 23; }

  gpu::View read_by(Launch& launch) const { return at(launch.reads(data)); }
  gpu::View written_by(Launch& launch) const { return at(launch.writes(data)); }

  char* data = nullptr;  // null too if the matrices are empty
  DType dtype = DType::kFloat32;
  Index rows = 0, cols = 0;
  gpu::View view{};

 private:
  gpu::View at(VkDeviceAddress address) const;
};

// A factor whose rows the shaders can load in pieces: the one given, or else a copy of it.
class Aligned : public Strided {
 public:
  Aligned(Device& device, const Strided& given, bool may_be_far);

 private:
  std::optional<Temporary> copy_;
};

// `seeds` is device memory, and needed only if there are several.
gpu::DropoutArgs describe(const Dropout& dropout, Compute compute, VkDeviceAddress seeds = 0);

}  // namespace flash::vulkan
