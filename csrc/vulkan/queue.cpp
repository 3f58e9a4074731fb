#include "vulkan/queue.h"

#include <cstring>
#include <utility>

#include "vulkan/faults.h"

namespace flash::vulkan {
namespace {

constexpr int kDispatchesPerBatch = 64, kTimestampsPerBatch = 256;
constexpr std::size_t kStagingBytes = 8 << 20;
constexpr std::size_t kMostUnordered = 512;
constexpr VkPipelineStageFlags kOurStages =
    VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkAccessFlags kWrites = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
constexpr VkAccessFlags kReads = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT;
constexpr VkAccessFlags kHostAccesses = VK_ACCESS_HOST_READ_BIT | VK_ACCESS_HOST_WRITE_BIT;

}  // namespace

Queue::Queue(const Adapter& adapter, VkDevice device, const Pipelines& pipelines)
    : adapter_(adapter), device_(device), pipelines_(pipelines) {
  vk.GetDeviceQueue(device, adapter.queue_family, 0, &queue_);
  fault_ = host_buffer(sizeof(gpu::Fault), Placement::kHost);
  std::memset(fault_.mapped, 0, fault_.size);

  const VkDescriptorPoolSize sets{VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC,
                                  std::uint32_t(batches_.size())};
  auto pool = FLASH_VK(DescriptorPoolCreateInfo, DESCRIPTOR_POOL_CREATE_INFO);
  pool.maxSets = sets.descriptorCount;
  pool.poolSizeCount = 1;
  pool.pPoolSizes = &sets;
  auto set = FLASH_VK(DescriptorSetAllocateInfo, DESCRIPTOR_SET_ALLOCATE_INFO);
  check(vk.CreateDescriptorPool(device, &pool, nullptr, &set.descriptorPool),
        "creating descriptors");
  set.descriptorSetCount = 1;
  set.pSetLayouts = &pipelines.set_layout;

  for (Batch& batch : batches_) {
    auto commands = FLASH_VK(CommandPoolCreateInfo, COMMAND_POOL_CREATE_INFO);
    commands.queueFamilyIndex = adapter.queue_family;
    check(vk.CreateCommandPool(device, &commands, nullptr, &batch.pool), "creating a command pool");
    auto buffer = FLASH_VK(CommandBufferAllocateInfo, COMMAND_BUFFER_ALLOCATE_INFO);
    buffer.commandPool = batch.pool;
    buffer.commandBufferCount = 1;
    check(vk.AllocateCommandBuffers(device, &buffer, &batch.commands), "creating a command buffer");
    const auto fence = FLASH_VK(FenceCreateInfo, FENCE_CREATE_INFO);
    check(vk.CreateFence(device, &fence, nullptr, &batch.fence), "creating a fence");
    auto queries = FLASH_VK(QueryPoolCreateInfo, QUERY_POOL_CREATE_INFO);
    queries.queryType = VK_QUERY_TYPE_TIMESTAMP;
    queries.queryCount = kTimestampsPerBatch;
    check(vk.CreateQueryPool(device, &queries, nullptr, &batch.timestamps), "creating timestamps");

    batch.arguments = host_buffer(kDispatchesPerBatch * kMostArgumentBytes, Placement::kArguments);
    check(vk.AllocateDescriptorSets(device, &set, &batch.set), "creating descriptors");
    const VkDescriptorBufferInfo window{batch.arguments.handle, 0, kMostArgumentBytes};
    auto write = FLASH_VK(WriteDescriptorSet, WRITE_DESCRIPTOR_SET);
    write.dstSet = batch.set;
    write.descriptorCount = 1;
    write.descriptorType = sets.type;
    write.pBufferInfo = &window;
    vk.UpdateDescriptorSets(device, 1, &write, 0, nullptr);
  }
}

Buffer Queue::host_buffer(VkDeviceSize size, Placement where) const {
  const Buffer buffer = Buffer::create(adapter_, device_, size, where);
  check(buffer ? VK_SUCCESS : VK_ERROR_OUT_OF_HOST_MEMORY, "allocating a staging buffer");
  return buffer;
}

void Queue::check_alive(VkResult result, const char* doing) {
  lost_ |= result < VK_SUCCESS;
  check(lost_ ? VK_ERROR_DEVICE_LOST : result, doing);
}

Queue::Batch& Queue::recording() {
  check_alive(VK_SUCCESS, "recording work");
  Batch& batch = batches_[current_];
  if (batch.recording) return batch;
  await(batch);
  check_alive(vk.ResetCommandPool(device_, batch.pool, 0), "recording work");
  auto begin = FLASH_VK(CommandBufferBeginInfo, COMMAND_BUFFER_BEGIN_INFO);
  begin.flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT;
  check_alive(vk.BeginCommandBuffer(batch.commands, &begin), "recording work");
  batch.argument_bytes = batch.staged_bytes = batch.dispatches = batch.work = 0;
  batch.recording = true;
  return batch;
}

void Queue::barrier(VkPipelineStageFlags stages, VkAccessFlags accesses) {
  auto memory = FLASH_VK(MemoryBarrier, MEMORY_BARRIER);
  memory.srcAccessMask = kWrites;
  memory.dstAccessMask = accesses;
  vk.CmdPipelineBarrier(recording().commands, kOurStages, stages, 0, 1, &memory, 0, nullptr, 0,
                        nullptr);
}

// A barrier orders everything earlier on the queue, so this list outlives submissions.
void Queue::order(std::span<const Access> accesses) {
  const auto conflicts = [&](const Access& now) {
    return std::ranges::any_of(unordered_,
                               [&](const Access& then) { return now.conflicts_with(then); });
  };
  if (unordered_.size() > kMostUnordered || std::ranges::any_of(accesses, conflicts)) {
    barrier(kOurStages, kReads | kWrites);
    unordered_.clear();
    ++counters.barriers;
  }
  unordered_.insert(unordered_.end(), accesses.begin(), accesses.end());
}

void Queue::dispatch(VkPipeline pipeline, std::span<const std::byte> arguments,
                     std::span<const Access> accesses, Index groups, double work) {
  if (groups > UINT32_MAX)
    fail("an operation is too large for Vulkan: it needs 2^32 workgroups or more");
  const VkPhysicalDeviceLimits& limits = adapter_.properties.limits;
  const double budget = adapter_.limits.work_per_submission;
  const Index most = std::clamp<double>(budget / work, 1, limits.maxComputeWorkGroupCount[0]);
  order(accesses);
  for (Index first = 0; first < groups; first += most) {
    const Index count = std::min(most, groups - first);
    if (recording().work + count * work > budget) submit();
    Batch& batch = recording();
    const std::uint32_t offset = batch.argument_bytes, first_group = first;
    std::memcpy(batch.arguments.mapped + offset, arguments.data(), arguments.size());
    batch.argument_bytes += round_up(arguments.size(), limits.minUniformBufferOffsetAlignment);
    vk.CmdBindPipeline(batch.commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    vk.CmdBindDescriptorSets(batch.commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipelines_.layout, 0,
                             1, &batch.set, 1, &offset);
    vk.CmdPushConstants(batch.commands, pipelines_.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                        sizeof first_group, &first_group);
    vk.CmdDispatch(batch.commands, count, 1, 1);
    ++counters.dispatches;
    batch.work += count * work;
    // A hundredth of the budget is worth starting on while the host records more.
    if (++batch.dispatches == kDispatchesPerBatch || batch.work > budget / 100) submit();
  }
}

// Makes room in the recording batch's staging buffer, and returns its offset.
VkDeviceSize Queue::stage(std::size_t bytes) {
  if (recording().staged_bytes + bytes > kStagingBytes) submit();
  Batch& batch = recording();
  if (!batch.staging) batch.staging = host_buffer(kStagingBytes, Placement::kHost);
  return std::exchange(batch.staged_bytes, batch.staged_bytes + round_up(bytes, 256));
}

void Queue::upload(const Allocator::Block& block, VkDeviceAddress to, const char* from,
                   std::size_t bytes) {
  order(std::array{Access{to, to + bytes, true}});
  ++counters.uploads;
  for (std::size_t done = 0; done < bytes; done += kStagingBytes) {
    const std::size_t size = std::min(kStagingBytes, bytes - done);
    const VkBufferCopy region{stage(size), to + done - block.buffer->address, size};
    const Batch& batch = recording();
    std::memcpy(batch.staging.mapped + region.srcOffset, from + done, size);
    vk.CmdCopyBuffer(batch.commands, batch.staging.handle, block.buffer->handle, 1, &region);
  }
}

void Queue::download(const Allocator::Block& block, char* to, VkDeviceAddress from,
                     std::size_t bytes) {
  order(std::array{Access{from, from + bytes, false}});
  ++counters.downloads;
  for (std::size_t done = 0; done < bytes; done += kStagingBytes) {
    const std::size_t size = std::min(kStagingBytes, bytes - done);
    const VkBufferCopy region{from + done - block.buffer->address, stage(size), size};
    const Batch& batch = recording();
    vk.CmdCopyBuffer(batch.commands, block.buffer->handle, batch.staging.handle, 1, &region);
    synchronize();
    std::memcpy(to + done, batch.staging.mapped + region.dstOffset, size);
  }
}

void Queue::copy(const Allocator::Block& to_block, VkDeviceAddress to,
                 const Allocator::Block& from_block, VkDeviceAddress from, std::size_t bytes) {
  order(std::array{Access{to, to + bytes, true}, Access{from, from + bytes, false}});
  const Buffer &target = *to_block.buffer, &source = *from_block.buffer;
  const VkBufferCopy region{from - source.address, to - target.address, bytes};
  vk.CmdCopyBuffer(recording().commands, source.handle, target.handle, 1, &region);
  if (target.mapped) barrier(VK_PIPELINE_STAGE_HOST_BIT, kHostAccesses);
  ++(target.mapped ? counters.downloads : counters.uploads);
}

void Queue::submit() {
  Batch& batch = batches_[current_];
  if (!batch.recording) return;
  batch.recording = false;
  check_alive(vk.EndCommandBuffer(batch.commands), "submitting work");
  auto info = FLASH_VK(SubmitInfo, SUBMIT_INFO);
  info.commandBufferCount = 1;
  info.pCommandBuffers = &batch.commands;
  check_alive(vk.QueueSubmit(queue_, 1, &info, batch.fence), "submitting work");
  batch.pending = true;
  batch.number = ++submitted_;
  current_ = (current_ + 1) % batches_.size();
  ++counters.submissions;
}

// Returns whether the batch has ended.
bool Queue::await(Batch& batch, std::uint64_t nanoseconds) {
  if (!batch.pending) return true;
  const VkResult result = vk.WaitForFences(device_, 1, &batch.fence, VK_TRUE, nanoseconds);
  if (result == VK_TIMEOUT) return false;
  batch.pending = false;
  check_alive(result, "waiting for work");
  check_alive(vk.ResetFences(device_, 1, &batch.fence), "waiting for work");
  for (std::uint32_t i = 0; const auto& ticks : std::exchange(batch.ticks, {})) {
    check_alive(vk.GetQueryPoolResults(device_, batch.timestamps, i++, 1, sizeof *ticks,
                                       ticks.get(), sizeof *ticks, VK_QUERY_RESULT_64_BIT),
                "reading timestamps");
  }
  return true;
}

void Queue::synchronize() {
  barrier(VK_PIPELINE_STAGE_HOST_BIT, kHostAccesses);
  wait_for(mark());
}

Mark Queue::mark(bool timed) {
  std::shared_ptr<std::uint64_t> ticks;
  if (timed) {
    if (adapter_.timestamp_bits == 0) fail("this Vulkan device has no timestamps");
    if (recording().ticks.size() == kTimestampsPerBatch) submit();
    Batch& batch = recording();
    const std::uint32_t slot = batch.ticks.size();
    vk.CmdResetQueryPool(batch.commands, batch.timestamps, slot, 1);
    vk.CmdWriteTimestamp(batch.commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, batch.timestamps,
                         slot);
    ticks = batch.ticks.emplace_back(std::make_shared<std::uint64_t>());
  }
  return {submitted_ + batches_[current_].recording, ticks};
}

bool Queue::reach(const Mark& mark, std::uint64_t nanoseconds) {
  if (mark.batch > submitted_) submit();
  return std::ranges::all_of(batches_, [&](Batch& batch) {
    return batch.number > mark.batch || await(batch, nanoseconds);
  });
}

bool Queue::has_reached(const Mark& mark) { return reach(mark, 0); }

void Queue::wait_for(const Mark& mark) {
  reach(mark, UINT64_MAX);
  ++counters.waits;
  report(*reinterpret_cast<gpu::Fault*>(fault_.mapped));
}

double Queue::seconds_between(const Mark& start, const Mark& end) {
  for (const Mark* each : {&start, &end}) {
    if (!has_reached(*each)) wait_for(*each);
  }
  // The clock wraps around, and the marks may have come in either order.
  const int unused = 64 - adapter_.timestamp_bits;
  const std::int64_t ticks = std::int64_t((*end.ticks - *start.ticks) << unused) >> unused;
  return ticks * 1e-9 * adapter_.properties.limits.timestampPeriod;
}

}  // namespace flash::vulkan
