// The product of bfloat16 pairs on AMX, whose eight registers each hold 16 x 16 words.
#pragma once

#include "cpu/matmul/product.h"

namespace flash::cpu {
namespace {

// A thread may use the unit while one of these lives.
class TileUnit {
  static constexpr Index kSide = 16, kRowBytes = kSide * sizeof(float);

 public:
  TileUnit() {
    // Byte 0 picks the palette. Each register's bytes per row start at 16, and its rows at 48.
    alignas(kCacheLine) std::uint8_t config[64] = {1};
    for (int tile = 0; tile < 8; ++tile) {
      config[16 + 2 * tile] = kRowBytes;
      config[48 + tile] = kSide;
    }
    configure_tiles(config);
  }
  ~TileUnit() { release_tiles(); }

  // As `product`, 32 x 32 at a time: registers 0 to 3 sum, 4 and 5 are left, 6 and 7 right.
  static void multiply(Scalars<float> a, Rows<float> b, Extent size, Into<float> c,
                       Lookahead& lookahead) {
    const Index cols = round_up(size.cols, kSide);
    const Matrix left{reinterpret_cast<char*>(const_cast<float*>(a.data)),
                      DType::kFloat32,
                      size.rows,
                      size.depth,
                      a.row_stride,
                      a.depth_stride};
    const Matrix right = b.matrix(size.depth, cols);
    Lookahead::Pace pace(lookahead);
    for (Index i = 0; i < size.rows; i += 2 * kSide) {
      for (Index j = 0; j < cols; j += 2 * kSide) {
        pace.after(4 * kSide * kSide * size.depth);
        zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
        for (Index d = 0; d < size.depth; d += kSide) {
          load_square<4>(left, i, d), load_square<6>(right, d, j);
          multiply_add_tiles<0, 4, 6>();
          load_square<7>(right, d, j + kSide);
          multiply_add_tiles<1, 4, 7>();
          load_square<5>(left, i + kSide, d);
          multiply_add_tiles<2, 5, 6>(), multiply_add_tiles<3, 5, 7>();
        }
        finish(c.from(i, j), std::min(2 * kSide, size.rows - i), std::min(2 * kSide, cols - j));
      }
    }
  }

 private:
  // A square at an edge, or one that lies by column, goes through a buffer.
  template <int kTile>
  static void load_square(const Matrix& from, Index row, Index col) {
    if (row >= from.rows || col >= from.cols) return zero_tile<kTile>();
    const Matrix square =
        from.block(Range{0, from.rows}.piece(row, kSide), Range{0, from.cols}.piece(col, kSide));
    if (square.rows == kSide && square.cols == kSide && square.col_stride == 1) {
      return load_tile<kTile>(square.data, square.row_stride * sizeof(float));
    }
    alignas(kCacheLine) float buffer[kSide * kSide];
    const Rows<float> rows{buffer, kSide};
    std::fill(rows[square.rows], rows[kSide], 0.0f);
    if (square.col_stride == 1) {
      copy_rows(square, rows);
    } else {
      transpose_bits(square.transposed(), rows);
    }
    load_tile<kTile>(buffer, kRowBytes);
  }

  static void finish(Into<float> c, Index rows, Index cols) {
    alignas(kCacheLine) float sums[2 * kSide][2 * kSide];
    store_tile<0>(sums[0], 2 * kRowBytes), store_tile<1>(sums[0] + kSide, 2 * kRowBytes);
    store_tile<2>(sums[kSide], 2 * kRowBytes), store_tile<3>(sums[kSide] + kSide, 2 * kRowBytes);
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < cols; j += kSide) c.put(i, j, load(sums[i] + j));
    }
  }
};

}  // namespace
}  // namespace flash::cpu
