// Device memory, pinned host memory, and copies between them.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "runtime.h"

namespace drycuda {
namespace {

constexpr double kMallocSeconds = 1e-4;
// In bytes per second.
constexpr double kDeviceCopyBandwidth = 1.5e12;
constexpr double kPageableCopyBandwidth = 10e9;
constexpr double kPinningBandwidth = 11e9;
const double pinned_copy_bandwidth = read_setting("DRYCUDA_LINK_GBS", 50) * 1e9;

const size_t max_unqueued_copy_bytes = read_setting("DRYCUDA_OVERTAKE", 0);
constexpr size_t kSmallCopyBytes = 64 << 10;
constexpr size_t kPageBytes = 2 << 20;  // the driver's alignment and granularity
constexpr int kPinnedHost = -1;

struct Allocation {
  size_t size;
  int device;  // or kPinnedHost
};

size_t capacity_bytes = read_setting("DRYCUDA_GIB", 79) * (1 << 30);
size_t used_bytes[kMaxDeviceCount];
double copy_engine_completion_time[kMaxDeviceCount][2];  // to the host, and to the device

// By start address. Never destroyed, since torch frees memory during exit.
std::map<const void*, Allocation>& get_allocations() {
  static auto* allocations = new std::map<const void*, Allocation>;
  return *allocations;
}

// Returns null for pageable host memory.
const Allocation* find_allocation(const void* pointer) {
  auto next = get_allocations().upper_bound(pointer);
  if (next == get_allocations().begin()) return nullptr;
  const auto& [start, allocation] = *std::prev(next);
  return pointer < static_cast<const char*>(start) + allocation.size ? &allocation : nullptr;
}

bool is_on_device(const Allocation* allocation) { return allocation && allocation->device != kPinnedHost; }

void* map_address_range(size_t size, int device) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  auto* mapping = static_cast<char*>(mmap(nullptr, size + kPageBytes, PROT_READ | PROT_WRITE, flags, -1, 0));
  char* start = mapping + (-reinterpret_cast<uintptr_t>(mapping) % kPageBytes);
  get_allocations()[start] = {size, device};
  return start;
}

// Returns the size of the range.
size_t unmap_address_range(void* start) {
  size_t size = get_allocations()[start].size;
  get_allocations().erase(start);
  munmap(start, size);
  return size;
}

bool try_use_capacity(size_t size) {
  if (used_bytes[current_device] + size > capacity_bytes) return false;
  used_bytes[current_device] += size;
  return true;
}

void count_pinning(size_t size) {
  add_host_time(size / kPinningBandwidth);
  counters.pinned_bytes += size;
}

// Each direction has one copy engine, which serves the copies of all streams in order.
void enqueue_host_link_copy(Stream& stream, size_t size, bool to_device, bool pinned) {
  double seconds = kMinKernelSeconds + size / (pinned ? pinned_copy_bandwidth : kPageableCopyBandwidth);
  if (size <= max_unqueued_copy_bytes) {
    enqueue_work(stream, get_host_time(), seconds);
  } else {
    double& engine_completion_time = copy_engine_completion_time[stream.device][to_device];
    enqueue_work(stream, std::max(get_host_time(), engine_completion_time), seconds);
    engine_completion_time = stream.completion_time;
  }
  (to_device ? counters.bytes_to_device : counters.bytes_to_host) += size;
  // With pageable memory, only a small copy to the device is asynchronous.
  if (!pinned && (!to_device || size > kSmallCopyBytes)) wait_until(stream.completion_time);
}

int enqueue_copy(void* destination, const void* source, size_t size, void* stream_handle) {
  auto lock = lock_state();
  const Allocation* source_allocation = find_allocation(source);
  const Allocation* destination_allocation = find_allocation(destination);
  bool from_device = is_on_device(source_allocation);
  bool to_device = is_on_device(destination_allocation);
  Stream& stream = get_stream(stream_handle);
  count_launch();
  if (from_device == to_device) {
    if (!from_device) std::memmove(destination, source, size);
    double seconds = kMinKernelSeconds + size / kDeviceCopyBandwidth;
    enqueue_work(stream, get_host_time(), seconds);
    counters.kernel_seconds += seconds;
    return 0;
  }
  // Numbers read as 0, and a single bool as true. Larger copies write nothing, so that their pages stay untouched.
  if (from_device && size <= kSmallCopyBytes) std::memset(destination, size == 1, size);
  bool pinned = source_allocation && destination_allocation;
  enqueue_host_link_copy(stream, size, to_device, pinned);
  return 0;
}

}  // namespace

size_t get_capacity() { return capacity_bytes; }

EXPORT void drycuda_set_capacity(size_t bytes) { capacity_bytes = bytes; }

// Device memory.

STUB(cudaMalloc, void** pointer, size_t size) {
  auto lock = lock_state();
  if (!try_use_capacity(size)) return last_error = cudaErrorMemoryAllocation;
  add_host_time(kMallocSeconds);
  counters.malloc_count += 1;
  *pointer = map_address_range(size, current_device);
  return 0;
}

STUB(cudaFree, void* pointer) {
  auto lock = lock_state();
  if (const Allocation* allocation = find_allocation(pointer)) {
    int device = allocation->device;
    wait_for_device(device);
    used_bytes[device] -= unmap_address_range(pointer);
  }
  return 0;
}

STUB(cudaMemGetInfo, size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = capacity_bytes - std::min(used_bytes[current_device], capacity_bytes);
  *total_bytes = capacity_bytes;
  return 0;
}

STUB(cudaPointerGetAttributes, cudaPointerAttributes* attributes, void* pointer) {
  auto lock = lock_state();
  const Allocation* allocation = find_allocation(pointer);
  *attributes = {.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
  attributes->devicePointer = attributes->hostPointer = pointer;
  if (allocation) {
    attributes->type = is_on_device(allocation) ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    attributes->device = is_on_device(allocation) ? allocation->device : 0;
  }
  return 0;
}

// Triton asks only for the device pointer.
STUB(cuPointerGetAttribute, void** value, int /*attribute*/, void* pointer) {
  *value = pointer;
  return 0;
}

// Virtual memory management, for expandable segments.

STUB(cuMemGetAllocationGranularity, size_t* granularity) {
  *granularity = kPageBytes;
  return 0;
}

STUB(cuMemAddressReserve, void** pointer, size_t size) {
  auto lock = lock_state();
  *pointer = map_address_range(size, current_device);
  return 0;
}

STUB(cuMemAddressFree, void* pointer) {
  auto lock = lock_state();
  unmap_address_range(pointer);
  return 0;
}

STUB(cuMemCreate, Allocation** handle, size_t size) {
  auto lock = lock_state();
  if (!try_use_capacity(size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = new Allocation{size, current_device};
  return 0;
}

STUB(cuMemRelease, Allocation* handle) {
  auto lock = lock_state();
  used_bytes[handle->device] -= handle->size;
  delete handle;
  return 0;
}

NO_OP_STUB(cuMemMap)
NO_OP_STUB(cuMemUnmap)
NO_OP_STUB(cuMemSetAccess)

// Pinned host memory.

STUB(cudaHostAlloc, void** pointer, size_t size) {
  auto lock = lock_state();
  count_pinning(size);
  *pointer = map_address_range(size, kPinnedHost);
  return 0;
}

STUB(cudaFreeHost, void* pointer) {
  auto lock = lock_state();
  counters.pinned_bytes -= unmap_address_range(pointer);
  return 0;
}

STUB(cudaHostRegister, void* pointer, size_t size) {
  auto lock = lock_state();
  count_pinning(size);
  get_allocations()[pointer] = {size, kPinnedHost};
  return 0;
}

STUB(cudaHostUnregister, void* pointer) {
  auto lock = lock_state();
  counters.pinned_bytes -= get_allocations()[pointer].size;
  get_allocations().erase(pointer);
  return 0;
}

// Copies.

STUB(cudaMemcpyAsync, void* destination, const void* source, size_t size, int /*kind*/, void* stream) {
  return enqueue_copy(destination, source, size, stream);
}

STUB(cudaMemcpyPeerAsync, void* destination, int, const void* source, int, size_t size, void* stream) {
  return enqueue_copy(destination, source, size, stream);
}

STUB(cudaMemcpy, void* destination, const void* source, size_t size) {
  enqueue_copy(destination, source, size, nullptr);
  wait_until(get_stream(nullptr).completion_time);
  return 0;
}

STUB(cudaMemsetAsync, void*, int, size_t, void* stream) { return launch_kernel(stream); }
NO_OP_STUB(cudaMemset)

}  // namespace drycuda
