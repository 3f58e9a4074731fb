// Attention on a device. Pointers are device memory.
#pragma once

#include "vulkan/launch/launch.h"

namespace flash::vulkan {

void attention_forward(Device& device, const Problem& problem);
// Biases that do not vary by key are not summed here. If given, the two dense [heads][queries]
// arrays receive each row's gradient of its sink, and of a number added to all its scores.
void attention_backward(Device& device, const Problem& problem, const Gradients& gradients,
                        char* sink_rows, char* shift_rows);
// Recomputes the weights from the forward's state, and adds them to `problem.weights`.
void attention_weights(Device& device, Problem problem);

}  // namespace flash::vulkan
