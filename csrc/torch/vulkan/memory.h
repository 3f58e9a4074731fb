#pragma once

#include "torch/vulkan/common.h"

namespace flash::device {

inline c10::DispatchKeySet keys_of(const c10::Storage& storage) {
  return c10::DispatchKeySet(c10::computeDispatchKey({}, {}, storage.device()));
}

// Gives `to` the pending conjugation and negation of `from`.
inline void copy_flags(const Tensor& from, const Tensor& to) {
  if (to.is_conj() != from.is_conj()) to._set_conj(from.is_conj());
  if (to.is_neg() != from.is_neg()) to._set_neg(from.is_neg());
}

// Whether the bytes of one are the bytes of the other, in one run.
inline bool lie_alike(const Tensor& a, const Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() &&
         a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg() &&
         a.is_non_overlapping_and_dense() &&
         ((a.is_contiguous() && b.is_contiguous()) || a.strides() == b.strides());
}

// Keeps as much of the contents as fits.
void resize_storage(const c10::Storage& storage, std::size_t bytes);

// All of a storage, on either side, as one row of bytes.
Tensor bytes_of(const c10::Storage& storage);

// The same memory as integers, so that a copy of any type keeps every bit.
Tensor as_bits(const Tensor& tensor);

}  // namespace flash::device
