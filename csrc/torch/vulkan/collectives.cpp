#include "torch/vulkan/collectives.h"

#include <torch/custom_class.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace flash::device {
namespace {

using c10::ivalue::Future;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

// Brings a finished transfer's results to the device, once, from whichever thread comes first.
class Delivery {
 public:
  explicit Delivery(std::shared_ptr<Mirror> mirror) : mirror_(std::move(mirror)) {}

  c10::IValue deliver(const c10::IValue& value = {}) {
    const std::lock_guard lock(mutex_);
    if (!delivered_) mirror_->write_back();
    delivered_ = true;
    return mirror_->to_device(value);
  }

 private:
  std::shared_ptr<Mirror> mirror_;
  std::mutex mutex_;
  bool delivered_ = false;
};

// A transfer between host twins, which is complete only when their originals have the results.
class MirroredWork final : public c10d::Work {
 public:
  MirroredWork(WorkPointer work, std::shared_ptr<Mirror> mirror)
      : Work(-1, work->retrieveOpType()),
        work_(std::move(work)),
        delivery_(std::make_shared<Delivery>(std::move(mirror))) {
    // A collective takes effect even if nobody waits for it, as before a barrier.
    try {
      future_ = delivering(work_->getFuture());
    } catch (const c10::Error&) {
      // Those that have no future, such as a receive, are complete only after `wait`.
    }
  }

  bool wait(std::chrono::milliseconds timeout) override {
    return delivered_if(work_->wait(timeout));
  }
  bool isCompleted() override { return delivered_if(work_->isCompleted()); }
  c10::intrusive_ptr<Future> getFuture() override {
    return future_ ? future_ : delivering(work_->getFuture());
  }
  std::vector<Tensor> result() override {
    return delivery_->deliver(work_->result()).toTensorVector();
  }
  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  int sourceRank() const override { return work_->sourceRank(); }
  void abort() override { work_->abort(); }

 private:
  bool delivered_if(bool done) {
    if (done) delivery_->deliver();
    return done;
  }

  c10::intrusive_ptr<Future> delivering(const c10::intrusive_ptr<Future>& future) const {
    return future->then(
        [delivery = delivery_](Future& done) { return delivery->deliver(done.value()); },
        future->elementType());
  }

  WorkPointer work_;
  std::shared_ptr<Delivery> delivery_;
  c10::intrusive_ptr<Future> future_;
};

}  // namespace

bool write_back_later(const std::shared_ptr<Mirror>& mirror, c10::IValue& result) {
  if (!result.isObject() || result.type() != c10::getCustomClassType<WorkPointer>()) return false;
  WorkPointer work = result.toCustomClass<c10d::Work>();
  if (!work) return false;  // a back end that has finished may return none
  result = WorkPointer(c10::make_intrusive<MirroredWork>(std::move(work), mirror));
  return true;
}

// Torch's own kernels would hand our tensors to the process group, which cannot read them.
FLASH_KERNELS(c10d, PrivateUse1, library) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (name.getNamespace() != "c10d" ||
        !dispatcher.findOp(name)->hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
      continue;
    }
    library.impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

}  // namespace flash::device
