// Reading and writing through indices, which every indexing operator comes down to.
//
// Each of these goes through a shape. It walks the indexed tensor by `strides`, which are 0 along
// the dimensions that the indices stand for, and the indices take it on from there.
#pragma once

#include "torch/vulkan/common.h"

namespace flash::device {

struct Lookup {
  Index dim;
  Tensor index;        // it broadcasts to the shape
  bool wraps = false;  // whether a negative index counts from the end
  Index ignored = gpu::kNoIndex;
};
using Lookups = c10::ArrayRef<Lookup>;

// An ignored index gives 0. Allocates `out` if it is undefined.
Tensor gather(const Tensor& self, Lookups lookups, at::IntArrayRef shape, at::IntArrayRef strides,
              const Tensor& out = {});

// `values` broadcast to the shape. Of those that go to one place, any one may be the last.
void scatter(const Tensor& self, Lookups lookups, at::IntArrayRef shape, at::IntArrayRef strides,
             const Tensor& values);

// Combines them there instead, by one of reduce.slang's ways. `self` is contiguous, and `values`
// have the shape and then the dimensions of `self` past its first `leading`, which alone are looked
// up.
void accumulate(int how, const Tensor& self, Index leading, Lookups lookups, at::IntArrayRef shape,
                at::IntArrayRef strides, const Tensor& values);

}  // namespace flash::device
