// Finds the rows that a backward can leave out, as those of tokens that the loss ignores.
//
// A row is idle if its gradient is exactly zero, and all that this would multiply is finite.
// Leaving it out then changes no result.
#pragma once

#include "cpu/matmul/pack.h"

namespace flash::cpu {
namespace {

// Whether `term(v)` is zero for every vector of the matrix. It stops at the first row that fails.
template <class T, class Term>
bool vanishes(const Matrix& matrix, Term term) {
  bool result = true;
  with_number_type<T>(matrix.dtype, [&]<class Stored>() {
    for (Index i = 0; result && i < matrix.rows; ++i) {
      const Stored* row = matrix.row<Stored>(i);
      Vec<IntOf<T>> others{};
      for (Index j = 0; j < matrix.cols; j += kLanes<T>) {
        others |=
            term(load_as<T>(row + j * matrix.col_stride, matrix.cols - j, matrix.col_stride)) != 0;
        if (others[0]) break;
      }
      result = sum_lanes<T>(others ? splat<T>(1) : Vec<T>{}) == 0;
    }
  });
  return result;
}

template <class T>
bool is_zero(const Matrix& matrix) {
  return vanishes<T>(matrix, [](Vec<T> v) { return v; });
}

template <class T>
bool is_finite(const Matrix& matrix) {
  return vanishes<T>(matrix, [](Vec<T> v) { return v - v; });
}

// Bit c says whether cell c of these queries is idle. A result that is finite vouches for its
// query, and for the keys and values that this sees.
template <class T>
std::uint64_t idle_cells(const Problem& problem, const Gradients& gradients, const Task& task) {
  const Matrix out_grad = gradients.out.at(task.head);
  std::uint64_t cells = 0;
  for (Index c = 0; c * kCell < task.queries.size(); ++c) {
    const Range rows = task.queries.piece(task.queries.begin + c * kCell, kCell);
    const bool is_idle = out_grad.cols > 0 && is_zero<T>(out_grad.block(rows)) &&
                         (!gradients.lse || is_zero<T>(gradients.lse.at(task.head).block(rows))) &&
                         is_finite<T>(problem.out.at(task.head).block(rows));
    cells |= std::uint64_t{is_idle} << c;
  }
  return cells;
}

template <class T>
void find_idle_rows(const RowSearch& job, const Threads& threads) {
  const Range rows{0, job.grad.rows};
  const int workers = threads.useful_for(64.0 * rows.size() + rows.size() * job.grad.cols / 8.0);
  TaskQueue pieces(ceil_div(rows.size(), kCell), workers);
  threads.run(workers, [&](int worker) {
    pieces.drain(worker, [&](Index piece) {
      for (Index i = piece * kCell; i < rows.piece(piece * kCell, kCell).end; ++i) {
        const auto is_harmless = [i](const Matrix& m) {
          return !m || is_finite<T>(m.block({i, i + 1}));
        };
        job.is_idle[i] =
            is_zero<T>(job.grad.block({i, i + 1})) && std::ranges::all_of(job.factors, is_harmless);
      }
    });
  });
}

}  // namespace
}  // namespace flash::cpu
