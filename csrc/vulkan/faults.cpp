#include "vulkan/faults.h"

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include "vulkan/errors.h"

namespace flash::vulkan {
namespace {

std::mutex mutex;
std::vector<std::string> messages;

}  // namespace

std::int64_t fault_number(const std::string& message) {
  const std::lock_guard lock(mutex);
  const std::int64_t number = std::ranges::find(messages, message) - messages.begin();
  if (number == std::ssize(messages)) messages.push_back(message);
  return number;
}

void report(gpu::Fault& fault) {
  if (!fault.bad_index && !fault.zero_divisor && !fault.assertion) return;
  const gpu::Fault found = std::exchange(fault, {});
  const std::string where = ", in an earlier operation on Vulkan";
  if (found.bad_index) {
    fail("index " + std::to_string(found.index) + " is out of range for a dimension of size " +
             std::to_string(found.bound) + where,
         Failure::kIndex);
  }
  if (found.zero_divisor) fail("ZeroDivisionError" + where);
  const std::lock_guard lock(mutex);
  fail(messages.at(found.assertion - 1) + where);
}

}  // namespace flash::vulkan
