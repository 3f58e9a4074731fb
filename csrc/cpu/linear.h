// A linear layer: its product, block by block on all threads, and then its epilogue.
#pragma once

#include "cpu/epilogue.h"
#include "cpu/matmul/blocked.h"
#include "cpu/matmul/few_rows.h"

namespace flash::cpu {
namespace {

template <class T, class Product>
void multiply_in_blocks(const Matmul& job, const Epilogue& then, const Threads& threads) {
  const Range rows{0, job.out.rows}, cols{0, job.out.cols};
  const int workers =
      threads.useful_for(0.25 * std::max(rows.size(), kCell) * cols.size() * job.left.cols);
  const Extent block = Product::choose_block(job, workers);
  const Index across = ceil_div(cols.size(), block.cols);
  std::vector<Product> products = make_workers<Product>(workers, job, block);
  const EpilogueKernel<T> epilogue(then);
  TaskQueue queue(ceil_div(rows.size(), block.rows) * across, workers);
  threads.run(workers, [&](int worker) {
    queue.drain(worker, [&](Index task) {
      const Range down = rows.piece(task / across * block.rows, block.rows);
      const Range along = cols.piece(task % across * block.cols, block.cols);
      products[worker].run(down, along);
      if (!then.is_identity()) epilogue.run(down, along);  // while the block is in the cache
    });
  });
}

template <class T>
void matmul(const Matmul& job, const Epilogue& then, const Threads& threads) {
  Arena arena;
  if (!job.has_few_rows()) return multiply_in_blocks<T, BlockedProduct<T>>(job, then, threads);
  if (job.right.row_stride == 1)
    return multiply_in_blocks<T, FewRowsAlongSum<T>>(job, then, threads);
  multiply_in_blocks<T, FewRowsAcrossSum<T>>(job, then, threads);
}

}  // namespace
}  // namespace flash::cpu
