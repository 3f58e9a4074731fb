#pragma once

#include <stdexcept>
#include <string>

namespace flash::vulkan {

enum class Failure { kGeneral, kOutOfMemory, kIndex };

// Throws. The binding replaces it, to throw its own kinds of exception.
inline void (*raise)(Failure, const std::string&) = [](Failure, const std::string& message) {
  throw std::runtime_error(message);
};

[[noreturn]] inline void fail(const std::string& message, Failure kind = Failure::kGeneral) {
  raise(kind, message);
  __builtin_unreachable();
}

}  // namespace flash::vulkan
