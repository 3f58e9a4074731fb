#include "torch/vulkan/random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/randint.h>

#include "torch/vulkan/elementwise.h"

namespace flash::device {
namespace {

using gpu::Operator;

struct Generator final : c10::GeneratorImpl {
  Generator(c10::DeviceIndex index, at::Generator host)
      : GeneratorImpl({kVulkan, index}, kKeys), host(std::move(host)) {}

  void set_current_seed(std::uint64_t seed) override { inner().set_current_seed(seed); }
  // Pickling asks for an offset, which this kind of generator does not have.
  std::uint64_t get_offset() const override { return 0; }
  void set_offset(std::uint64_t offset) override {
    TORCH_CHECK(offset == 0, "a Vulkan generator has no offset: use set_state");
  }
  std::uint64_t current_seed() const override { return inner().current_seed(); }
  std::uint64_t seed() override { return inner().seed(); }
  void set_state(const c10::TensorImpl& state) override { inner().set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return inner().get_state(); }
  Generator* clone_impl() const override { return new Generator(device().index(), host.clone()); }

  c10::GeneratorImpl& inner() const { return *host.unsafeGetGeneratorImpl(); }

  at::Generator host;
};

// Dropout's masks are too large to upload. The host draws only their seed.
Tensor& bernoulli_(Tensor& self, double probability, std::optional<at::Generator> generator) {
  TORCH_CHECK(probability >= 0 && probability <= 1, "bernoulli_ expects p in [0, 1], not ",
              probability);
  covered_if(self.numel() <= INT32_MAX);
  if (generator) generator = on_host(*generator);
  const auto seed = at::randint(Index{1} << 62, {}, generator, at::kLong).item<Index>();
  apply(probability > 0 ? Operator::Bernoulli : Operator::Zero, Rule::kAssigning, self, {},
        DropoutBits(seed, 0, 1 - probability));
  return self;
}

std::tuple<Tensor, Tensor> dropout(const Tensor& input, double probability,
                                   std::optional<bool> trains) {
  covered_if(is_supported_float(input));
  Tensor kept = at::empty_like(input, input.options().dtype(at::kBool));
  if (trains == false) return {input.clone(), kept.fill_(true)};
  bernoulli_(kept, 1 - probability, {});
  const Tensor gain = wrapped(probability < 1 ? 1 / (1 - probability) : 0);
  return {apply(Operator::ScaledProduct, Rule::kArithmetic, {}, {input, kept, gain}), kept};
}

}  // namespace

const at::Generator& default_generator() {
  static const auto* const generator =
      new at::Generator(at::make_generator<Generator>(0, at::detail::getDefaultCPUGenerator()));
  return *generator;
}

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<Generator>(index, at::detail::createCPUGenerator());
}

at::Generator on_host(const at::Generator& generator) {
  if (!generator.defined() || generator.device().type() != kVulkan) return generator;
  return generator.get<Generator>()->host;
}

void make_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema().arguments();
  for (auto at = stack->end() - schema.size(); at != stack->end(); ++at) {
    if (at->isGenerator()) *at = on_host(at->toGenerator());
  }
  c10::IValue& argument = *(stack->end() - (schema.back().is_out() ? 1 : schema.size()));
  const Tensor target = argument.toTensor();
  argument = at::empty_strided(target.sizes(), target.strides(), target.options().device(at::kCPU));
  op.callBoxed(stack);
  const Tensor made = stack->back().toTensor();
  stack->back() = target.resize_(made.sizes()).copy_(made);
}

FLASH_KERNELS(aten, PrivateUse1, library) {
  for (const char* name :
       {"normal_", "uniform_", "random_", "random_.from", "random_.to", "exponential_", "cauchy_",
        "geometric_", "log_normal_", "randperm.generator_out", "range.out", "linspace.out",
        "logspace.out", "eye.out", "eye.m_out"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&make_on_host>());
  }
  library.impl("bernoulli_.float", or_fallback<&bernoulli_>());
  library.impl("native_dropout", or_fallback<&dropout>());
}

}  // namespace flash::device
