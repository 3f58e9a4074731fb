// Our operators on the CPU.
#include "torch/backend.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/ops.h>

#include <cstring>

#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "torch/cpu/products.h"

namespace flash::binding {
namespace {

std::atomic<bool> own_product[4];  // by floating-point DType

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

}  // namespace

void use_own_product(DType dtype, bool use) { own_product[int(dtype)] = use; }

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

void backend::attention_forward(const Problem& problem) {
  cpu::kernels().forward(problem, torch_threads());
}

void backend::attention_backward(const Call& call, const Gradients& gradients, const Biases&) {
  cpu::kernels().backward(call.problem, gradients, torch_threads());
}

void backend::multiply(Factor left, Factor right, const std::optional<Tensor>& bias, Factor out,
                       const Epilogue& then) {
  const Matmul job{left.matrix, right.matrix, bias ? bias->matrix() : Matrix{}, out.matrix};
  if (own_product[int(job.out.dtype)] && (job.is_large() || job.has_few_rows())) {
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

STABLE_TORCH_LIBRARY_IMPL(flash_ext, CPU, library) {
#define FLASH_REGISTER(name, kernel) library.impl(name, boxed<kernel>);
  FLASH_OPERATORS(FLASH_REGISTER)
#undef FLASH_REGISTER
}

}  // namespace flash::binding
