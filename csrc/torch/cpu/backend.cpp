// Our operators on the CPU.
#include "torch/backend.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/ops.h>

#include <cstdio>
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "torch/cpu/products.h"

namespace flash::binding {
namespace {

std::atomic<OwnProduct> own_product[4];  // by floating-point DType

bool runs_on_own_product(const Matmul& job) {
  const OwnProduct least = job.has_few_rows() ? OwnProduct::kForFewRows
                           : job.is_large()   ? OwnProduct::kUnlessThin
                                              : OwnProduct::kAlways;
  return job.left.cols > 0 && own_product[int(job.out.dtype)] >= least;
}

// Torch's intra-op pool, which follows torch.set_num_threads.
cpu::Threads torch_threads() {
  const auto run = [](int count, const std::function<void(int)>& worker) {
    if (count == 1) return worker(0);
    torch::stable::parallel_for(0, count, 1, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) worker(static_cast<int>(i));
    });
  };
  return {static_cast<int>(torch::stable::get_num_threads()), run};
}

Tensor gather_rows(const Tensor& from, std::span<const Index> rows, const Shape& shape) {
  const Tensor gathered = Tensor::empty(shape, from.dtype());
  Epilogue copy;
  copy.input = from.flattened();
  copy.out = gathered.flattened();
  copy.source_rows = rows;
  backend::epilogue(copy);
  return gathered;
}

// The shaders clamp the map's entries instead, since the host cannot read them there.
void check_block_map(const Problem& problem) {
  const Index blocks = problem.masks[0].layout().rows / kMaskBlock;
  for (Index slice = 0; problem.block_map && slice < problem.block_map.slices(); ++slice) {
    const Matrix map = problem.block_map.slice(slice);
    for (Index i = 0; i < map.rows; ++i) {
      for (Index j = 0; j < map.cols; ++j) {
        const Index block = map.row<Index>(i)[j * map.col_stride];
        require(block >= 0 && block < blocks, "block_map names block ", block, " of ", blocks);
      }
    }
  }
}

}  // namespace

void use_own_product(DType dtype, OwnProduct when) { own_product[int(dtype)] = when; }

// Torch may come from another compiler, which cannot catch our exceptions. So it throws one itself,
// once nothing of ours is left to clean up.
void backend::run_for_dispatcher(Kernel* kernel, Frame& frame) {
  char message[2048];
  try {
    return kernel(frame);
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s", error.what());
  }
  aoti_torch_check(false, __func__, __FILE__, __LINE__, message);
}

bool backend::owns(const TorchTensor& tensor) { return tensor.is_cpu(); }

std::string backend::device_name() { return "cpu"; }

AtenTensorHandle backend::allocate(const Shape& shape, const Shape& strides, std::int32_t dtype) {
  AtenTensorHandle handle = nullptr;
  const auto status = aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(),
                                               dtype, aoti_torch_device_type_cpu(), 0, &handle);
  require(status == AOTI_TORCH_SUCCESS, "not enough memory for a result of shape ", shape);
  Index bytes = 0;
  void* data = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(handle, &bytes));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(handle, &data));
  cpu::map_ahead(data, bytes, torch_threads());
  return handle;
}

void backend::zero(const Tensor& dense) {
  std::memset(dense.matrix().data, 0, dense.numel() * size_of(dense.dtype()));
}

void backend::attention_forward(const Problem& problem, const std::optional<Tensor>&) {
  check_block_map(problem);
  cpu::attention_forward(problem, torch_threads());
}

void backend::attention_backward(const Call& call, const Gradients& gradients, const Biases&) {
  check_block_map(call.problem);
  cpu::attention_backward(call.problem, gradients, torch_threads());
}

void backend::multiply(Factor left, Factor right, const std::optional<Tensor>& bias, Factor out,
                       const Epilogue& then) {
  const Matmul job{left.matrix, right.matrix, bias ? bias->matrix() : Matrix{}, out.matrix};
  if (runs_on_own_product(job)) {
    ++cpu::counters().products;
    return cpu::kernels().matmul(job, then, torch_threads());
  }
  const auto view = [](Factor factor) { return factor.owner.view_as(factor.matrix); };
  const Tensor c = view(out), a = view(left), b = view(right);
  TORCH_ERROR_CODE_CHECK(
      bias ? aoti_torch_cpu_addmm_out(c.handle(), bias->handle(), a.handle(), b.handle(), 1, 1)
           : aoti_torch_cpu_mm_out(c.handle(), a.handle(), b.handle()));
  if (!then.is_identity()) epilogue(then);
}

void backend::epilogue(const Epilogue& job) { cpu::kernels().epilogue(job, torch_threads()); }

// Gathers the busy rows, and one idle row, whose gradient then serves all the others.
LinearBackward::Results backend::linear_backward(LinearBackward call) {
  constexpr double kCopy = 40;  // multiply-adds that take as long as copying an element
  const Matrix grad = call.grad.flattened();
  const double work = call.work_per_row(), copies = kCopy * (grad.cols + work / grad.cols);
  if (grad.rows < 2 || !call.weight || !(work > copies / 4)) return call.run();
  std::vector<char> is_idle(grad.rows);
  cpu::kernels().find_idle_rows({grad, call.factors(), is_idle.data()}, torch_threads());
  const Index idle = std::ranges::count(is_idle, true) - 1;
  if (idle * work <= (grad.rows - idle) * copies) return call.run();

  std::vector<Index> kept{std::ranges::find(is_idle, true) - is_idle.begin()}, places(grad.rows);
  for (Index i = 0; i < grad.rows; ++i) {
    if (is_idle[i]) continue;
    places[i] = std::ssize(kept);
    kept.push_back(i);
  }
  call.epilogue.source_rows = kept;
  if (call.wanted[1])
    call.input = gather_rows(*call.input, kept, {std::ssize(kept), call.input->size(-1)});
  LinearBackward::Results results = call.run();
  if (auto& rows = results[0])
    rows = gather_rows(*rows, places, with_width(call.grad.shape(), rows->size(-1)));
  cpu::counters().idle_rows += idle;
  return results;
}

STABLE_TORCH_LIBRARY_IMPL(flash_ext, CPU, library) {
#define FLASH_REGISTER(name, kernel) library.impl(name, boxed<kernel>);
  FLASH_OPERATORS(FLASH_REGISTER)
#undef FLASH_REGISTER
}

}  // namespace flash::binding
