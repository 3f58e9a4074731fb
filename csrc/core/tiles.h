// Tile classification: the one place that decides which scores are computed, and which are masked.
#pragma once

#include <array>
#include <vector>

#include "core/problem.h"

namespace flash {

// Scores are skipped in square cells of this side, and blocks start on cell boundaries.
constexpr Index kCell = 16;
// The most queries in a tile.
constexpr Index kPanel = 64;

// What a mask does to the scores of a cell.
enum class Cover : std::uint8_t { kClear, kPartial, kHidden };

// One `Cover` per cell of a mask. Heads and rows that share the mask's memory share these too.
class MaskSummary {
 public:
  MaskSummary() = default;
  // Cells that the band hides are not read. With a `map`, the mask is a sparse one's pool.
  MaskSummary(const Operand& mask, const Band& band, const Operand* map);

  // The summary is complete once each of `parts()` has been scanned, in any order, on any thread.
  Index parts() const { return cells_.empty() ? 0 : mask_->slices() * cell_rows_; }
  Index elements() const { return std::ssize(cells_) * kCell * std::min(rows_, kCell); }
  void scan(Index part);

  struct Slice {
    const Cover* cells = nullptr;
    const Range* visible = nullptr;
    Index row_step = 0, col_step = 0;
    Matrix map;

    Index block_at(Index query, Index key) const {
      return map.row<Index>(query / kMaskBlock)[key / kMaskBlock * map.col_stride];
    }
    // The part of `keys` outside which a cell's queries, from this one on, see nothing.
    Range visible_among(Index query, Range keys) const;
    Cover at(Index query, Index key) const {
      if (map) {
        query = block_at(query, key) * kMaskBlock + query % kMaskBlock;
        key %= kMaskBlock;
      }
      return cells ? cells[query / kCell * row_step + key / kCell * col_step] : Cover::kClear;
    }
  };
  Slice slice(Index head) const;

 private:
  const Operand *mask_ = nullptr, *map_ = nullptr;
  Band band_;
  Index rows_ = 0, cols_ = 0, cell_rows_ = 0, cell_cols_ = 0;
  std::vector<Cover> cells_;
  std::vector<Range>
      visible_;  // for each row of cells, the keys from its first visible cell to its last
};

using MaskSummaries = std::array<MaskSummary, kMasks>;

// A rectangle of scores that has to be computed.
struct Tile {
  Range queries, keys;
  std::array<Range, kMasks> masked;  // the keys on which each mask has an effect
};

class TileClassifier {
 public:
  TileClassifier(const Band& band, const MaskSummaries& masks, Index head) : band_(band) {
    for (int m = 0; m < kMasks; ++m) {
      if (masks[m].parts() > 0) masks_[m] = masks[m].slice(head);
    }
  }

  // The most tiles that a block can have.
  static Index capacity(BlockSize block) {
    return ceil_div(block.queries, kPanel) * ceil_div(block.keys, kCell);
  }

  // Gives no tile to the queries of cell c, counted from `first_query`, where bit c is set.
  void leave_out(Index first_query, std::uint64_t cells) {
    first_query_ = first_query;
    left_out_ = cells;
  }

  // The part of `keys` outside which the masks hide all from these queries.
  Range visible_keys(Range queries, Range keys) const;

  // Covers the visible cells of queries x keys with tiles, and returns the part of `room` used.
  // A tile lies in one panel, counted from the first query.
  std::span<Tile> cover(Range queries, Range keys, Tile* room) const;

 private:
  Range without_ends_left_out(Range panel) const;
  Tile classify_strip(Range panel, Range strip) const;

  const Band& band_;
  std::array<MaskSummary::Slice, kMasks> masks_;
  Index first_query_ = 0;
  std::uint64_t left_out_ = 0;
};

}  // namespace flash
