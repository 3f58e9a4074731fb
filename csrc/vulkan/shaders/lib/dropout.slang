// The dropout bits of csrc/core/dropout.h.
#pragma once

#include "../tiled_interface.h"
#include "common.slang"

uint avalanche(uint x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

struct DropoutBits {
  uint4 keys;
  int threshold;

  uint rowKey(uint row) { return avalanche(avalanche(row ^ keys.x) + keys.y); }
  uint columnKey(uint column) { return avalanche(avalanche(column ^ keys.z) + keys.w); }

  // `x` is row key ^ column key.
  bool keeps(uint x) {
    x *= 0x85EBCA6Bu;
    return int((x ^ (x >> 16)) * 0xC2B2AE35u) >= threshold;
  }
};

DropoutBits dropoutBits(DropoutArgs dropout, uint head) {
  DropoutBits bits = {uint4(0), dropout.threshold};
  const int64_t seed =
      dropout.seeds == 0 ? dropout.seed : ((int64_t*)dropout.seeds)[head / dropout.heads_per_seed];
  [ForceUnroll] for (uint i = 0; i < 4; ++i) {
    const uint key = avalanche(avalanche((i + 1) * 0x9E3779B9u ^ uint(seed)) ^ uint(seed >> 32));
    bits.keys[i] = avalanche(key ^ head % dropout.heads_per_seed);
  }
  return bits;
}
