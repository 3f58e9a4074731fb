// Streams and events. A device has one queue, so all of its streams run in the order of their
// calls.
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/stubs/base.h>

#include "torch/vulkan/device.h"

namespace flash::device {
namespace {

using vulkan::Queue;

template <class Function>
auto on_queue(c10::DeviceIndex index, Function function) {
  return vulkan::Device::get(index < 0 ? current_device() : index)
      .locked([&](Queue& queue, vulkan::Allocator&) { return function(queue); });
}

struct Event {
  Event(c10::DeviceIndex device, bool timed)
      : device(device), mark(on_queue(device, [&](Queue& queue) { return queue.mark(timed); })) {}

  bool is_reached() const {
    return on_queue(device, [&](Queue& queue) { return queue.has_reached(mark); });
  }
  void wait() const {
    on_queue(device, [&](Queue& queue) { queue.wait_for(mark); });
  }
  double seconds_to(const Event& end) const {
    TORCH_CHECK(device == end.device && mark.ticks && end.mark.ticks,
                "both events must be on one device, and made with enable_timing=True");
    return on_queue(device, [&](Queue& queue) { return queue.seconds_between(mark, end.mark); });
  }

  c10::DeviceIndex device;
  vulkan::Mark mark;
};

const Event& event_at(const void* handle) { return *static_cast<const Event*>(handle); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kVulkan; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return vulkan::adapters().usable.size();
  }
  c10::Device getDevice() const override { return {kVulkan, current_device()}; }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < deviceCount(), "there is no device ", device, ", only ",
                int(deviceCount()), " in all");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device() = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  c10::DeviceCapability getDeviceCapability(c10::Device device) const override {
    const vulkan::Limits& limits = vulkan::Device::get(indexed(device).index()).limits();
    c10::DeviceCapability capability;
    std::uint64_t& bits = capability.capability_data.capability_bits = 0;
    for (int type = 0; type < c10::NumScalarTypes; ++type)
      bits |= std::uint64_t{storage_type(at::ScalarType(type), limits).has_value()} << type;
    return capability;
  }

  c10::Stream getStream(c10::Device device) const override {
    return numbered(device, current_stream(device));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return numbered(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> count = 0;
    return numbered(device, ++count);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return numbered(stream.device(), std::exchange(current_stream(stream.device()), stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    return Event(stream.device_index(), false).is_reached();
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    on_queue(index, [](Queue& queue) { queue.synchronize(); });
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    Event* next = new Event(stream.device_index(), flag == c10::EventFlag::BACKEND_DEFAULT);
    destroyEvent(std::exchange(*event, next), 0);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event && event_at(event).device != stream.device_index()) event_at(event).wait();
  }
  bool queryEvent(void* event) const override { return !event || event_at(event).is_reached(); }
  void synchronizeEvent(void* event) const override {
    if (event) event_at(event).wait();
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return 1e3 * event_at(start).seconds_to(event_at(end));
  }

  c10::Device indexed(c10::Device device) const {
    return device.has_index() ? device : getDevice();
  }
  c10::Stream numbered(c10::Device device, c10::StreamId id) const {
    return c10::Stream(c10::Stream::UNSAFE, indexed(device), id);
  }
  c10::StreamId& current_stream(c10::Device device) const {
    thread_local std::array<c10::StreamId, 128> streams{};
    return streams.at(indexed(device).index());
  }
};

// The profiler records an event on either side of each operator.
struct ProfilerClock final : torch::profiler::impl::ProfilerStubs {
  using Stub = torch::profiler::impl::ProfilerVoidEventStub;

  bool enabled() const override { return true; }
  void record(c10::DeviceIndex* device, Stub* event, std::int64_t* nanoseconds) const override {
    if (device) *device = current_device();
    if (nanoseconds) *nanoseconds = c10::getTime();
    *event = std::make_shared<Event>(current_device(), true);
  }
  float elapsed(const Stub* start, const Stub* end) const override {
    const Event &first = event_at(start->get()), &last = event_at(end->get());
    return first.device == last.device ? 1e6 * first.seconds_to(last) : 0;
  }
  void synchronize() const override { Event(current_device(), false).wait(); }
  void onEachDevice(std::function<void(int)> function) const override {
    function(current_device());
  }
  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
};

}  // namespace

void install_streams() {
  c10::impl::DeviceGuardImplRegistrar(kVulkan, new Guard);
  torch::profiler::impl::registerPrivateUse1Methods(new ProfilerClock);
}

}  // namespace flash::device
