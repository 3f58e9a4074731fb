// Records work into batches, and submits them without waiting.
#pragma once

#include <array>
#include <memory>
#include <span>

#include "vulkan/allocator.h"
#include "vulkan/pipelines.h"

namespace flash::vulkan {

// A point in a queue's work.
struct Mark {
  std::uint64_t batch = 0;               // it is reached when so many batches have ended
  std::shared_ptr<std::uint64_t> ticks;  // the device's clock at that point, if it was asked for
};

struct QueueCounters {
  std::uint64_t dispatches = 0, barriers = 0, submissions = 0, uploads = 0, downloads = 0,
                waits = 0;
};

class Queue {
 public:
  static constexpr std::size_t kMostArgumentBytes = 4096;

  Queue(const Adapter& adapter, VkDevice device, const Pipelines& pipelines);

  // `work` estimates a workgroup's time in multiply-adds. Long jobs are cut between workgroups,
  // into submissions that a desktop's watchdog leaves alone.
  void dispatch(VkPipeline pipeline, std::span<const std::byte> arguments,
                std::span<const Access> accesses, Index groups, double work);
  // Returns once the host's bytes have been staged.
  void upload(const Allocator::Block& block, VkDeviceAddress to, const char* from,
              std::size_t bytes);
  void download(const Allocator::Block& block, char* to, VkDeviceAddress from, std::size_t bytes);
  // Between device memory and pinned memory, without the host.
  void copy(const Allocator::Block& to_block, VkDeviceAddress to,
            const Allocator::Block& from_block, VkDeviceAddress from, std::size_t bytes);
  // Waits for all work, and reports a fault that a shader has met.
  void synchronize();

  // The end of the work so far.
  Mark mark(bool timed = false);
  // Starts the work before the mark, and does not wait.
  bool has_reached(const Mark& mark);
  void wait_for(const Mark& mark);
  double seconds_between(const Mark& start, const Mark& end);

  // A failed submission may have dropped work, so nothing on the device can be trusted after it.
  void check_alive(VkResult result, const char* doing);
  VkDeviceAddress fault_address() const { return fault_.address; }

  QueueCounters counters;

 private:
  struct Batch {
    VkCommandPool pool;
    VkCommandBuffer commands;
    VkFence fence;
    VkDescriptorSet set;
    VkQueryPool timestamps;
    std::vector<std::shared_ptr<std::uint64_t>> ticks;  // one for each of those that is in use
    std::uint64_t number = 0;
    Buffer arguments, staging;
    std::size_t argument_bytes = 0, staged_bytes = 0;
    int dispatches = 0;
    double work = 0;
    bool recording = false, pending = false;
  };

  Buffer host_buffer(VkDeviceSize size, Placement where) const;
  Batch& recording();
  void barrier(VkPipelineStageFlags stages, VkAccessFlags accesses);
  void order(std::span<const Access> accesses);
  VkDeviceSize stage(std::size_t bytes);
  void submit();
  bool await(Batch& batch, std::uint64_t nanoseconds = UINT64_MAX);
  bool reach(const Mark& mark, std::uint64_t nanoseconds);

  const Adapter& adapter_;
  VkDevice device_;
  const Pipelines& pipelines_;
  VkQueue queue_;
  std::array<Batch, 4> batches_;
  std::size_t current_ = 0;
  std::uint64_t submitted_ = 0;
  std::vector<Access> unordered_;  // since the last barrier
  Buffer fault_;                   // a gpu::Fault
  bool lost_ = false;
};

}  // namespace flash::vulkan
