// The allocators of device and pinned memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>
#if SIM_TORCH >= 209
#include <c10/core/CachingDeviceAllocator.h>
#endif

#include "ordering.h"

namespace sim {

// As in CUDA, the allocating stream may reuse a freed block at once, so a free counts as a write there.
inline void free_on_device(void* context) {
  Lock lock;
  std::unique_ptr<BlockRef> owner(static_cast<BlockRef*>(context));
  Block& block = **owner;
  state.usage[block.device].current -= block.nbytes;

  // Reuse waits for recorded streams, so their accesses cannot race with it.
  for (int queue : block.recorded_queues) {
    block.read_at[queue] = 0;
    if (block.last_writer == queue) {
      block.written_at = 0;
    }
  }
  tick(block.home_queue);
  note_access(block, block.home_queue, /*writes=*/true, "free");

  if (block.recorded_queues.empty()) {
    run_until(clock_of(block.home_queue));
    block.poison();
    block.release_capacity();
  }
  // The block takes up capacity until each recorded stream has come this far.
  for (int queue : block.recorded_queues) {
    state.queues[queue].deferred.push_back({tick(queue), [keep_alive = *owner] {}});
  }
}

inline c10::DataPtr allocate_on_device(size_t nbytes) {
  Lock lock;
  int device = current_device;
  Usage& usage = state.usage[device];
  auto fits = [&] { return !usage.capacity || usage.active + int64_t(nbytes) <= usage.capacity; };
  if (!fits()) {
    host_wait_for_device(device);  // as CUDA does, to get back the blocks that streams still hold
  }
  usage.oom_count += !fits();
  TORCH_CHECK_WITH(
      OutOfMemoryError, fits(), "sim:", device, " out of memory. Tried to allocate ", nbytes, " bytes");

  auto block = std::make_shared<Block>(nbytes);
  block->device = device;
  block->home_queue = current_queue(device);
  // A write, because earlier work on this stream might still be using recycled memory.
  block->last_writer = block->home_queue;
  block->written_at = tick(block->home_queue);
  block->holds_capacity = true;

  usage.active += nbytes;
  usage.current += nbytes;
  usage.cumulative += nbytes;
  usage.peak = std::max(usage.peak, usage.current);
  state.initialized = true;
  return {block->data, new BlockRef(block), free_on_device, Device(kSim, device)};
}

inline void reset_peak(int device) {
  Lock lock;
  state.usage[device].peak = state.usage[device].current;
}

inline BlockRef device_block(const c10::DataPtr& pointer) {
  return pointer.get_deleter() == free_on_device ? *static_cast<BlockRef*>(pointer.get_context()) : nullptr;
}

// Looks up by address, as a CUDA driver does, so that any alias of pinned memory counts as pinned.
inline BlockRef pinned_block(const void* address) {
  Lock lock;
  auto after = state.pinned.upper_bound(static_cast<const char*>(address));
  if (after == state.pinned.begin()) {
    return nullptr;
  }
  const BlockRef& block = std::prev(after)->second;
  return address <= block->data + block->nbytes ? block : nullptr;
}

// Null for pageable host memory.
inline BlockRef block_of(const at::Tensor& tensor) {
  return tensor.is_cpu() ? pinned_block(tensor.storage().data()) : device_block(tensor.storage().data_ptr());
}

// Host memory is not checked: a race on it shows as wrong values, since copies run late.
inline void note_access(const at::Tensor& tensor, int queue, bool writes, const std::string& operation) {
  if (BlockRef block = tensor.is_cpu() ? nullptr : block_of(tensor)) {
    note_access(*block, queue, writes, operation);
  }
}

inline void record_use(const c10::DataPtr& pointer, const Stream& stream) {
  Lock lock;
  if (BlockRef block = device_block(pointer)) {
    block->recorded_queues.insert(queue_of(stream));
  }
}

template <class Interface>
struct BasicAllocator : Interface {
  c10::DataPtr allocate(size_t nbytes) override { return allocate_on_device(nbytes); }
  void copy_data(void* target, const void* source, size_t nbytes) const override {
    std::memcpy(target, source, nbytes);
  }
};

#if SIM_TORCH >= 209
// torch.accelerator reads statistics only from a c10::DeviceAllocator.
struct ReportingAllocator : BasicAllocator<c10::DeviceAllocator> {
  bool initialized() override {
    Lock lock;
    return state.initialized;
  }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& pointer, Stream stream) override { record_use(pointer, stream); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    Lock lock;
    const Usage& usage = state.usage[device];
    c10::CachingDeviceAllocator::DeviceStats stats;  // entry 0 is the sum over all pools
    stats.allocated_bytes[0].current = usage.current;
    stats.allocated_bytes[0].peak = usage.peak;
    stats.allocated_bytes[0].allocated = usage.cumulative;
    stats.num_ooms = usage.oom_count;
    stats.active_bytes[0].current = usage.active;
    stats.reserved_bytes[0].current = usage.active;
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex device) override {
    Lock lock;
    state.usage[device].cumulative = 0;
  }
  void resetPeakStats(DeviceIndex device) override { reset_peak(device); }

  // Free and total bytes. No `override`, as not every supported torch declares it.
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) {
    Lock lock;
    const Usage& usage = state.usage[device];
    size_t total = usage.capacity ? usage.capacity : size_t(16) << 30;
    return {total - usage.active, total};
  }
};
#endif

struct PinnedAllocator : c10::Allocator {
  static void release(void* address) {
    Lock lock;
    state.pinned.erase(static_cast<char*>(address));
  }
  c10::DataPtr allocate(size_t nbytes) override {
    TORCH_CHECK_NOT_IMPLEMENTED(!minimal, "the minimal sim device has no pinned memory");
    Lock lock;
    auto block = std::make_shared<Block>(nbytes);
    state.pinned[block->data] = block;
    return {block->data, block->data, release, Device(c10::kCPU)};
  }
  void copy_data(void* target, const void* source, size_t nbytes) const override {
    std::memcpy(target, source, nbytes);
  }
};

inline c10::Allocator* make_device_allocator() {
#if SIM_TORCH >= 209
  if (!minimal) {
    return new ReportingAllocator;
  }
#endif
  return new BasicAllocator<c10::Allocator>;
}

// Leaked, like the state.
inline c10::Allocator* const device_allocator = make_device_allocator();
inline c10::Allocator* const pinned_allocator = new PinnedAllocator;

}  // namespace sim
