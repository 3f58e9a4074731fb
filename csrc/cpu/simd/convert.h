// Loads and stores between the types that tensors hold and the compute type T.
#pragma once

#include "cpu/simd/vector.h"

namespace flash::cpu {
namespace {

enum class Half : std::uint16_t {};
enum class BFloat : std::uint16_t {};
// Booleans of a mask, which load as 0 or -inf.
enum class Keep : std::uint8_t {};
enum class Block : std::uint8_t {};

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, double> ? DType::kFloat64 : DType::kFloat32;

// One vector's worth of elements as they lie in memory.
template <class T, class Stored>
using Raw = Pack<typename std::conditional_t<std::is_enum_v<Stored>, std::underlying_type<Stored>,
                                             std::type_identity<Stored>>::type,
                 kLanes<T>>;

template <class T, class Stored>
FLASH_INLINE Vec<T> decode(Raw<T, Stored> raw) {
  if constexpr (std::is_same_v<Stored, Half>) {
    return from_half(raw);
  } else if constexpr (std::is_same_v<Stored, BFloat>) {
    return Vec<T>(widen(raw) << 16);
  } else if constexpr (std::is_enum_v<Stored>) {
    Vec<IntOf<T>> flags;
    if constexpr (std::is_same_v<T, float>) {
      flags = Vec<IntOf<T>>(widen(raw));
    } else {
      flags = __builtin_convertvector(raw, Vec<IntOf<T>>);
    }
    constexpr bool kTrueKeeps = std::is_same_v<Stored, Keep>;
    return flags != 0 ? splat<T>(kTrueKeeps ? 0 : -kInfinity<T>)
                      : splat<T>(kTrueKeeps ? -kInfinity<T> : 0);
  } else {
    return __builtin_convertvector(raw, Vec<T>);
  }
}

// Rounds to the nearest, ties to even.
template <class T, class Stored>
FLASH_INLINE Raw<T, Stored> encode(Vec<T> v) {
  if constexpr (std::is_same_v<Stored, Half>) {
    return to_half(v);
  } else if constexpr (std::is_same_v<Stored, BFloat>) {
    const Words bits = Words(v), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return narrow(v == v ? rounded : Words{} + 0x7FC0);
  } else {
    return v;
  }
}

// Loads min(count, kLanes) elements, `stride` apart. The other lanes decode from zero bits.
template <class T, class Stored>
FLASH_INLINE Vec<T> load_as(const Stored* from, Index count = kLanes<T>, Index stride = 1) {
  Raw<T, Stored> raw;
  if (count >= kLanes<T> && stride == 1) [[likely]] {
    std::memcpy(&raw, from, sizeof raw);
    return decode<T, Stored>(raw);
  }
  if constexpr (sizeof(Stored) >= kSmallestMaskedElement) {
    if (stride == 1) {
      const auto padded = load_masked(from, count * sizeof(Stored));
      std::memcpy(&raw, &padded, sizeof raw);
      return decode<T, Stored>(raw);
    }
  }
  Stored gathered[kLanes<T>] = {};
  for (Index i = 0; i < std::min<Index>(count, kLanes<T>); ++i) gathered[i] = from[i * stride];
  std::memcpy(&raw, gathered, sizeof raw);
  return decode<T, Stored>(raw);
}

// Stores min(count, kLanes) consecutive elements.
template <class T, class Stored>
FLASH_INLINE void store_as(Stored* to, Vec<T> v, Index count = kLanes<T>) {
  const Raw<T, Stored> raw = encode<T, Stored>(v);
  if (count >= kLanes<T>) [[likely]] {
    std::memcpy(to, &raw, sizeof raw);
  } else if constexpr (sizeof(Stored) >= kSmallestMaskedElement) {
    Words padded{};
    std::memcpy(&padded, &raw, sizeof raw);
    store_masked(to, padded, count * sizeof(Stored));
  } else {
    std::memcpy(to, &raw, count * sizeof(Stored));
  }
}

// Calls `body.operator()<Stored>()` for a type of queries, keys or values that computes in T.
template <class T, class Body>
FLASH_INLINE void with_number_type(DType dtype, Body&& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::kFloat16) return body.template operator()<Half>();
    if (dtype == DType::kBFloat16) return body.template operator()<BFloat>();
  }
  body.template operator()<T>();
}

// The same for the type of a mask.
template <class T, class Body>
FLASH_INLINE void with_mask_type(DType dtype, Body&& body) {
  if (dtype == DType::kKeep) return body.template operator()<Keep>();
  if (dtype == DType::kBlock) return body.template operator()<Block>();
  if (dtype == DType::kFloat32) return body.template operator()<float>();
  with_number_type<T>(dtype, body);
}

}  // namespace
}  // namespace flash::cpu
