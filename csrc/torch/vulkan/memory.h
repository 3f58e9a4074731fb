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

// All of a storage, on either side, as one row of bytes.
Tensor bytes_of(const c10::Storage& storage);

// The same memory as integers, so that a copy of any type keeps every bit.
Tensor as_bits(const Tensor& tensor);

}  // namespace flash::device
