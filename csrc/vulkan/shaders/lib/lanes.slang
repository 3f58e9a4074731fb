// Combines the values of several threads of a workgroup, in a fixed order.
#pragma once

#include "common.slang"

groupshared real laneValues[kThreads];

// What leaves any value as it is, when they are combined.
real neutral(int how) {
  return how == kMax ? -INFINITY - 1 : how == kMin ? INFINITY : real(how == kProductOfAll);
}

real combine(int how, real a, real b) {
  if (how == kProductOfAll) return a * b;
  return how == kMax || how == kMaxMagnitude ? larger(a, b) : how == kMin ? smaller(a, b) : a + b;
}

// `lanes` is a power of two, and a thread's partners are `spacing` apart. All get the result.
real combineLanes(int how, real value, uint thread, uint lanes, uint spacing) {
  const uint lane = thread / spacing % lanes;
  sync();
  laneValues[thread] = value;
  sync();
  for (uint reach = lanes / 2; reach > 0; reach /= 2) {
    if (lane < reach)
      laneValues[thread] = combine(how, laneValues[thread], laneValues[thread + reach * spacing]);
    sync();
  }
  return laneValues[thread - lane * spacing];
}
