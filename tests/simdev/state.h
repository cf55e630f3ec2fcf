// The simulator's state: memory blocks, stream queues and counters, behind one lock.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Device.h>
#include <c10/core/Stream.h>
#include <c10/core/impl/alloc_cpu.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace sim {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 4;
constexpr int kStreamsPerDevice = 8;  // stream 0 is the default one
constexpr int kQueues = kDevices * kStreamsPerDevice;
constexpr int kPoison = 0xFF;  // NaN in every floating type, so that reading stale memory shows

inline bool switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value && std::string(value) == "1";
}

inline const bool minimal = switched_on("SIMDEV_MINIMAL");
inline const bool lazy = switched_on("SIMDEV_LAZY");

// A vector clock: for each queue, the last of its operations that is known to come earlier.
using Clock = std::array<int64_t, kQueues>;

// One allocation, on a device or in pinned host memory.
struct Block {
  // The spare byte gives an empty block an address of its own.
  explicit Block(size_t nbytes) : data(static_cast<char*>(c10::alloc_cpu(nbytes + 1))), nbytes(nbytes) {
    poison();
  }
  Block(const Block&) = delete;
  ~Block() {
    release_capacity();
    c10::free_cpu(data);
  }
  void poison() { std::memset(data, kPoison, nbytes); }
  void release_capacity();

  char* data;
  size_t nbytes;
  int device = -1;  // -1 for pinned memory
  int home_queue = 0;  // the one that allocated it
  int last_writer = 0;
  int64_t written_at = 0;  // on the last writer's clock
  Clock read_at{};  // each queue's latest read since that write
  std::set<int> recorded_queues;  // named by record_stream
  bool holds_capacity = false;
};

// Deferred work shares ownership, so a block can outlive its tensor.
using BlockRef = std::shared_ptr<Block>;

struct Deferred {
  int64_t time;  // on its own queue's clock
  std::function<void()> run;
};

// The work of one stream. Queues are numbered across all devices.
struct Queue {
  Clock clock{};
  std::deque<Deferred> deferred;
};

// One device's memory, in bytes.
struct Usage {
  int64_t current = 0;  // owned by tensors
  int64_t peak = 0;
  int64_t cumulative = 0;
  int64_t active = 0;  // `current`, plus freed blocks that a recorded stream may still use
  int64_t capacity = 0;  // 0 for no limit
  int64_t oom_count = 0;
  int64_t copied_in = 0;  // from the host, in all
  int64_t copied_out = 0;
};

struct State {
  std::recursive_mutex mutex;  // recursive, as kernels allocate and free
  std::array<Queue, kQueues> queues;
  Clock host_clock{};  // what the host has waited for
  std::array<int, kDevices> streams_handed_out{};
  std::array<Usage, kDevices> usage;
  std::map<const char*, BlockRef> pinned;  // by first address
  std::vector<std::string> races;
  std::vector<at::Generator> generators;  // each device's default one
  bool initialized = !lazy;
};

inline State& state = *new State;  // leaked: tensors outlive static destructors
inline thread_local DeviceIndex current_device = 0;
inline thread_local std::array<int, kDevices> current_streams{};

extern "C" {
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

// Waits without the GIL, since the mutex's owner needs that to free a tensor that Python has seen.
inline std::unique_lock<std::recursive_mutex> acquire_mutex() {
  std::unique_lock lock(state.mutex, std::try_to_lock);
  if (!lock) {
    auto* thread_state = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    lock.lock();
    if (thread_state) {
      PyEval_RestoreThread(thread_state);
    }
  }
  return lock;
}

struct Lock {
  std::unique_lock<std::recursive_mutex> guard = acquire_mutex();
};

inline void Block::release_capacity() {
  if (holds_capacity) {
    state.usage[device].active -= nbytes;
  }
  holds_capacity = false;
}

inline int index_of(Device device) {
  int index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < kDevices, "invalid device ordinal ", index);
  return index;
}

inline int queue_of(int device, int stream_id) {
  return device * kStreamsPerDevice + stream_id;
}

inline int queue_of(const Stream& stream) {
  return queue_of(stream.device_index(), stream.id());
}

inline int current_queue(int device) {
  return queue_of(device, current_streams[device]);
}

inline Clock& clock_of(int queue) {
  return state.queues[queue].clock;
}

}  // namespace sim
