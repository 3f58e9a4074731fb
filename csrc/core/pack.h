#pragma once

namespace flash {

// The compiler's generic vector, which has the arithmetic operators on every target.
template <class T, int kSize>
struct VectorOf {
  typedef T type __attribute__((vector_size(kSize * sizeof(T))));
};
template <class T, int kSize>
using Pack = typename VectorOf<T, kSize>::type;

}  // namespace flash
