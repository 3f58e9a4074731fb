// Records work into batches, and submits them without waiting.
#pragma once

#include <array>
#include <span>

#include "vulkan/allocator.h"
#include "vulkan/pipelines.h"

namespace flash::vulkan {

// A block of memory that a command reads or writes.
struct Access {
  VkDeviceAddress begin, end;
  bool writes;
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
  // Waits for all work, and reports an index that a shader found out of range.
  void synchronize();

  // The device's clock when the work so far is done: `mark` 0 and 1, then read their distance.
  void mark_time(std::uint32_t mark);
  double seconds_between_marks();

  VkDeviceAddress fault_address() const { return fault_.address; }

  QueueCounters counters;

 private:
  struct Batch {
    VkCommandPool pool;
    VkCommandBuffer commands;
    VkFence fence;
    VkDescriptorSet set;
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
  void await(Batch& batch);
  void check_alive(VkResult result, const char* doing);

  const Adapter& adapter_;
  VkDevice device_;
  const Pipelines& pipelines_;
  VkQueue queue_;
  VkQueryPool timestamps_;
  std::array<Batch, 4> batches_;
  std::size_t current_ = 0;
  std::vector<Access> unordered_;  // since the last barrier
  Buffer fault_;                   // a flag, an index and its bound
  bool lost_ = false;
};

}  // namespace flash::vulkan
