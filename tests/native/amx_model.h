// AMX's instructions in software, in place of those in csrc/cpu/simd/amx.cpp. It checks how they
// are used. It cannot check the instructions themselves, nor the system's leave to run them.
#pragma once

#include "cpu/simd/vector.h"

namespace flash::cpu {
namespace {

struct TileState {
  bool configured = false;
  std::uint32_t words[8][16][16];
};
thread_local TileState tiles;

auto& tile(int index) {
  if (!tiles.configured) __builtin_trap();
  return tiles.words[index];
}

void configure_tiles(const void* config) {
  const auto* bytes = static_cast<const std::uint8_t*>(config);
  tiles.configured = bytes[0] == 1;
  for (int i = 0; i < 8; ++i) tiles.configured &= bytes[16 + 2 * i] == 64 && bytes[48 + i] == 16;
}
void release_tiles() { tiles.configured = false; }

template <int kTile>
void zero_tile() {
  std::memset(tile(kTile), 0, sizeof tile(kTile));
}
template <int kTile>
void load_tile(const void* from, Index row_bytes) {
  for (int i = 0; i < 16; ++i)
    std::memcpy(tile(kTile)[i], static_cast<const char*>(from) + i * row_bytes, 64);
}
template <int kTile>
void store_tile(void* to, Index row_bytes) {
  for (int i = 0; i < 16; ++i)
    std::memcpy(static_cast<char*>(to) + i * row_bytes, tile(kTile)[i], 64);
}
template <int kSum, int kLeft, int kRight>
void multiply_add_tiles() {
  for (int i = 0; i < 16; ++i) {
    Words sum = load(tile(kSum)[i]);
    for (int d = 0; d < 16; ++d) {
      sum = Words(multiply_add_pairs(Floats(sum), Floats(Words{} + tile(kLeft)[i][d]),
                                     Floats(load(tile(kRight)[d]))));
    }
    store(tile(kSum)[i], sum);
  }
}

}  // namespace
}  // namespace flash::cpu
