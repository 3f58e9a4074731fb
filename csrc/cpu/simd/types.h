// The vector types of an instruction set, whose file first defines FLASH_VECTOR_BYTES.
#pragma once

namespace flash::cpu {
namespace {

constexpr int kVectorBytes = FLASH_VECTOR_BYTES;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vec = Pack<T, kLanes<T>>;

using Floats = Vec<float>;
using Doubles = Vec<double>;
// Unsigned integers, one for each lane of Floats.
using Words = Pack<std::uint32_t, kLanes<float>>;
using Shorts = Pack<std::uint16_t, kLanes<float>>;
using Bytes = Pack<std::uint8_t, kLanes<float>>;

}  // namespace
}  // namespace flash::cpu
