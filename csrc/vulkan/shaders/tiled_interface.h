// What the host hands to the attention and matmul shaders. Both C++ and Slang compile this file.
#pragma once

#include "interface.h"

// Their specialisation constants: the number, the name in Slang, and the field of flash::Tiling.
// clang-format off
#define FLASH_TILE_CONSTANTS(X)                                                                    \
  X(0, TYPE, type)                /* how the operands are stored */                                \
  X(1, OPTIONS, options)          /* the option bits, or kAnyOptions */                            \
  X(2, ROLE, role)                /* what attention computes, or how matmul's factors lie */       \
  X(3, FLOW, flow)                /* how attention reaches the streamed rows */                    \
  X(4, THREADS, threads)          /* in a workgroup */                                             \
  X(5, SUBGROUP, subgroup)                                                                         \
  X(6, TEAM, team)                /* threads that share a block of sums */                         \
  X(7, ROWS, rows)                /* of the result, for a workgroup */                             \
  X(8, COLS, cols)                /* of matmul's result, likewise */                               \
  X(9, TEAM_ROWS, team_rows)      /* the same two for a team */                                    \
  X(10, TEAM_COLS, team_cols)                                                                      \
  X(11, SIDE, side)               /* the length of the sum that one step covers */                 \
  X(12, PART, part)               /* how much of a step is in registers at a time */               \
  X(13, KEY_WIDTH, key_width)     /* attention's widths, padded */                                 \
  X(14, VALUE_WIDTH, value_width)                                                                  \
  X(15, BUFFERS, buffers)         /* with two copies of the tiles, a step needs one barrier */     \
  X(16, SHARED, shared)           /* slots of shared memory */                                     \
  X(17, TURNS, turns)             /* whether to transpose tiles that do not lie along the sum */   \
  X(18, M, m)                     /* a cooperative matrix product is (M x K) * (K x N) */          \
  X(19, N, n)                                                                                      \
  X(20, K, k)                                                                                      \
  X(21, N_LANES, n_lanes)         /* these five are a flash::MatrixLayout */                       \
  X(22, N_RUN, n_run)                                                                              \
  X(23, M_RUN, m_run)                                                                              \
  X(24, TRANSPOSED, transposed)                                                                    \
  X(25, HANDOVER, handover)                                                                        \
  X(26, WIDEST, widest)           /* of the two widths */                                          \
  X(27, STAGED_PIECES, pieces)    /* the most of a tile that a thread carries */                   \
  X(28, LOOKUPS, lookups)         /* what attention finds through a table */
// clang-format on

#ifdef __cplusplus
namespace flash::vulkan::gpu {
#endif

// One compiled shader then serves all options, and reads them from its arguments.
static const int kAnyOptions = -1;

// Options that attention and matmul share.
static const int kDropout = 1;
static const int kPartial = 2;      // the results are partial sums, which another shader finishes
static const int kWideResults = 4;  // results, and what is added to them, lie in aligned quads

// The elements in a piece, which is what one load takes: 8 halves, or else 4.
#define FLASH_PIECE(type) (4 + 4 * ((type) / kFloat16))
inline int pieceOf(int type) { return FLASH_PIECE(type); }

// The slots that a tile takes in shared memory. A slot holds eight halves for matrix units, whose
// lines are padded against bank conflicts, or else four numbers of the compute type.
inline int matrixSlots(int lines, int width) { return lines * (width / 8 + 1); }
inline int plainSlots(int lines, int width) { return lines * (width / 4) + lines / 4; }
// A subgroup writes its sums out through this many, two matrices at a time.
inline int drainSlots(int rows, int cols) { return rows * (cols / 2 + 1); }

// For n below 2^31, n / value is n * multiplier >> 31 + ceil(log2(value)).
struct Divisor {
  uint value, multiplier;
};

struct Axis {
  Divisor heads_per_step, size;
  int64_t stride;
};

static const int kAxes = 5;

// A flash::Operand. Its address is 0 if it is absent.
struct View {
  uint64_t address;
  int64_t row_stride, col_stride;
  int axis_count, unused;
  Axis axes[kAxes];
};

struct DropoutArgs {
  int64_t seed;
  uint64_t seeds;  // if there are several: one per `heads_per_seed` heads
  Number gain;
  uint heads_per_seed;
  int threshold, first_row, first_column;
};

// A sum's steps are shared between `splits` workgroups. If they are still too many for one
// dispatch, each of several rounds takes the next `steps` of them.
struct Round {
  int splits, first_step, steps, is_last;
};

// ---- matmul.slang, matvec.slang and epilogue.slang

static const int kLeftByColumn = 1, kRightByColumn = 2;  // ROLE: whose columns are consecutive

static const int kAddend = 8, kKeepsProduct = 16, kResidual = 32, kRelu = 64, kGelu = 128;
static const int kBackward = 256;   // the activation's gradient
static const int kWideInput = 512;  // as kWideResults, for the epilogue's own input
// Leave out the idle runs: of the result's rows, or of the sum.
static const int kSkipsRows = 1024, kSkipsSteps = 2048;
static const int kRunRows = 32;
// Each batch has its own range of the result's rows, or of the sum.
static const int kGroupsRows = 4096, kGroupsTerms = 8192;

static const int kLeft = 0, kRight = 1, kAdded = 2, kProduct = 3, kOutput = 4, kSkipped = 5;
static const int kSaved = 6, kMatmulViews = 7;

// product = alpha * left * right + beta * added, and output = skipped +
// dropout(activation(product)). The epilogue shader takes `left` in place of left * right, or else
// the partial sums.
struct MatmulArgs {
  View views[kMatmulViews];
  uint64_t partials;   // dense [batch][split][rows][columns in whole quads], in the compute type
  uint64_t idle_runs;  // an int for each run, which is 1 if a factor is zero there
  uint64_t ends;       // an int for each batch, at which its range ends and the next one starts
  DropoutArgs dropout;
  Number alpha, beta;
  Round round;
  int options, batch, rows, cols, depth, unused;
};

// idle_runs.slang. The first view is the gradient, and the others are what it multiplies.
struct IdleArgs {
  View views[3];
  uint64_t idle;
  int rows, cols[3];
};

// ---- the attention shaders

// ROLE: the forward, or the gradients that a dispatch computes.
static const int kForward = 0, kQueryGradient = 1, kKeyGradient = 2, kValueGradient = 4;
static const int kMaskGradient = 8;

static const int kStaged = 0;   // FLOW: whole rows pass through shared memory, fetched a step ahead
static const int kChunked = 1;  // wider rows pass through it a chunk of columns at a time
static const int kDirect = 2;   // for a few queries, each thread loads what it multiplies

// HANDOVER: how a matrix of sums becomes the next product's factor.
static const int kInPlace = 0, kSwapHalves = 1, kThroughShared = 2;

static const int kWrongLayout = 1, kWrongRounding = 2;  // what layout_check.slang can find

static const int kSoftcap = 8, kAlibi = 16, kSinkGradient = 64;
static const int kRagged = 32;       // a width is less than its padded one
static const int kFrugal = 128;      // spends instructions to save registers
static const int kHides = 256;       // some score may be hidden
static const int kWeights = 512;     // kMaskGradient sums the weights instead
static const int kRolled = 1024;     // like kFrugal, but as a last resort
static const int kMaskOptions = 11;  // from this bit on, four for each mask: its type plus 1, or 0

// LOOKUPS: the first mask is sparse, and the keys are in pages. See core/problem.h.
static const int kSparse = 1, kPaged = 2;
static const int kPoolSide = 128, kHiddenEntry = 0, kKeptEntry = 1;

// The blocks of a sparse mask, whose view is that of its map.
struct Pool {
  uint64_t address;
  uint last, unused;
};

static const int kClear = 0, kMixed = 1, kHidden = 2;  // what a mask does to a tile

static const int kMergeSplits = 0, kPrepareBackward = 1, kFindBusy = 2;  // attention_rows.slang

static const int kQuery = 0, kKey = 1, kValue = 2, kResult = 3, kState = 4, kLse = 5;
static const int kResultGrad = 6, kLseGrad = 7, kSinkView = 8, kSlopes = 9;
// Two of each. A cover has a number for each tile of its mask. Targets are the gradients.
static const int kMask = 10, kCover = 12, kTarget = 14, kAttentionViews = 16;

// Some of a sequence's queries or keys, which one workgroup owns.
struct Block {
  int first, query_begin, query_end, key_begin, key_end, origin;
};

struct AttentionArgs {
  View views[kAttentionViews];
  // Forward: dense [head][slot][query][value's quads, then the maximum and the sum]. There is a
  // slot for each split, and one more for the earlier rounds. Backward: as in MatmulArgs, but
  // for dQ the second is what attention/key_offset.slang carries from round to round.
  uint64_t partials[2];
  uint64_t statistics;  // for the backward: a quad per head and query
  uint64_t busy;        // optional: for each head, the queries [x, y) outside which all are idle
  uint64_t blocks;      // a Block each, for packed sequences
  uint64_t pages;       // an int for each page, which is its first row
  Divisor page_size;
  Pool pool;
  DropoutArgs dropout;
  Number scale, softcap;
  Round round;
  Block whole;  // without packing
  int options, left, right, query_step;
  int heads, queries, keys, key_width, value_width;
  int block_count, column_slices, members, slots, keeps_result;
  int column_lanes, split_lanes;  // the threads that share a row in attention_rows.slang
  float key_sample;               // flash::kKeySample
  uint zero;                      // which a compiler cannot know
};

// attention_cover.slang, for a mask of this size.
struct CoverArgs {
  View views[1];
  uint64_t cover;  // dense [slice][tile row][tile column]
  Pool pool;
  int rows, cols, tile_rows, tile_cols;
};

#ifdef __cplusplus
}  // namespace flash::vulkan::gpu
#endif
