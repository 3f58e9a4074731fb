// An open device. All its methods may be called from any thread.
#pragma once

#include <mutex>

#include "vulkan/chain.h"
#include "vulkan/pinned.h"

namespace flash::vulkan {

// Device memory is named by a pointer that the host can offset but never follow. One flipped bit
// makes a slip crash on a software device too, whose addresses are the host's own.
constexpr std::uint64_t kNotOnHost = std::uint64_t{1} << 54;
inline VkDeviceAddress address_of(const void* data) {
  return reinterpret_cast<std::uint64_t>(data) ^ kNotOnHost;
}

class Device {
 public:
  // Opens the device on first use. It stays open, since tensors can outlive any destructor.
  static Device& get(int index);
  // The open device whose pinned memory this is, or null.
  static Device* pinning(const void* data);
  static bool is_any_open();
  static bool is_open(int index);
  // Whether this process was forked from one that had a device open.
  static bool is_forked();
  // Lets pending work end, before the process does, and saves the pipeline caches.
  static void finish_all();

  const Limits& limits() const { return adapter_.limits; }

  char* allocate(std::size_t bytes);
  void free(void* data);
  void empty_cache();
  void upload(void* to, const void* from, std::size_t bytes);
  void download(void* to, const void* from, std::size_t bytes);

  // Host memory that the device copies to and from by itself. Neither copy waits.
  char* allocate_pinned(std::size_t bytes);
  void free_pinned(void* data);
  void upload_pinned(void* to, const void* from, std::size_t bytes);
  void download_pinned(void* to, const void* from, std::size_t bytes);
  // Waits until the host may read pinned memory, or with `writing` change it.
  void settle_pinned(bool writing);

  // Keeps a small elementwise step back, so that it can share a dispatch with later ones.
  void defer(std::string_view flavour, const gpu::Link& link, std::span<const Footprint> uses);
  VkDeviceAddress fault_address() const { return queue_.fault_address(); }

  // Calls `function(queue, allocator)` with the device locked, and all work so far recorded.
  template <class Function>
  auto locked(Function function) {
    const std::lock_guard lock(mutex_);
    record_chains();
    return function(queue_, allocator_);
  }

  // See Pipelines::choose.
  Pipelines::Choice choose(const Shader& demand,
                           const std::function<std::vector<Shader>()>& candidates);
  // Every shader compiled so far, in that order, with how often it was launched.
  struct Compiled {
    Shader shader;
    Pipeline pipeline;
    std::uint64_t launches;
  };
  std::vector<Compiled> compiled();
  // Lets tests run another GPU's shapes here. Nothing else may be using the device.
  void set_limits(const Limits& limits);

 private:
  friend class Launch;
  explicit Device(Adapter& adapter);

  // These expect the device to be locked.
  void record(const Shader& shader, std::span<const std::byte> arguments,
              std::span<const Access> accesses, Index groups, double work);
  void record(Chain& chain);
  bool is_in_a_chain(const Access& access) const;
  void record_chains();
  void record_chains_before(std::span<const Access> accesses, const Chain* except = nullptr);
  const Allocator::Block& block_for(const Access& access);

  Adapter& adapter_;
  VkDevice handle_;
  std::mutex mutex_;
  Allocator allocator_;
  Pipelines pipelines_;
  Queue queue_;
  PinnedMemory pinned_;
  std::map<std::string_view, Chain> chains_;  // by flavour. None depends on another.
  std::vector<VkDeviceAddress> held_;         // freed blocks that a chain still uses
  std::map<VkPipeline, std::uint64_t> launches_;
};

// Device memory for the length of a scope.
class Temporary {
 public:
  Temporary(Device& device, Index bytes) : device_(device), data_(device.allocate(bytes)) {}
  template <class Item>
  Temporary(Device& device, const std::vector<Item>& items)
      : Temporary(device, items.size() * sizeof(Item)) {
    device.upload(data_, items.data(), items.size() * sizeof(Item));
  }
  Temporary(const Temporary&) = delete;
  ~Temporary() { device_.free(data_); }

  char* data() const { return data_; }

 private:
  Device& device_;
  char* data_;
};

// One run of a shader. Every address goes through it, which is how the queue learns of
// dependencies.
class Launch {
 public:
  explicit Launch(Device& device) : device_(device) { uses_.reserve(16); }

  // Both give 0 for null.
  VkDeviceAddress reads(const void* data) { return use(data, false); }
  VkDeviceAddress writes(void* data) { return use(data, true); }

  // `work` is a workgroup's multiply-adds. `bytes` may leave out the unused end of the arguments.
  template <class Args>
  void run(const Shader& shader, const Args& args, Index groups, double work,
           std::size_t bytes = sizeof(Args)) {
    static_assert(sizeof(Args) <= Queue::kMostArgumentBytes);
    submit(shader, {reinterpret_cast<const std::byte*>(&args), bytes}, groups, work);
  }

 private:
  VkDeviceAddress use(const void* data, bool writes);
  void submit(const Shader& shader, std::span<const std::byte> arguments, Index groups,
              double work);

  Device& device_;
  std::vector<Access> uses_;
};

}  // namespace flash::vulkan
