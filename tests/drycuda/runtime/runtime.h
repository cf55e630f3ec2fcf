// Shared declarations of the stub that replaces the CUDA runtime, the driver, cuBLAS and NVML.
// Kernels do nothing, and device memory is address space that is never touched.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <mutex>

#define EXPORT extern "C" __attribute__((visibility("default")))

// Exports `name` without conflicting with its declaration in CUDA's headers. The caller passes and removes the
// arguments, so a stub may omit trailing parameters. It returns a status, where 0 is success in every library.
// Other stubs can call it as stub_<name>.
#define STUB(name, ...)                               \
  EXPORT int stub_##name(__VA_ARGS__) __asm__(#name); \
  int stub_##name(__VA_ARGS__)
#define NO_OP_STUB(name) \
  STUB(name) { return 0; }

namespace drycuda {

constexpr int kMaxDeviceCount = 8;
constexpr double kMinKernelSeconds = 2e-6;

struct Stream {
  double completion_time = 0;  // of all the work enqueued so far
  int device = 0;
};

// device.py reads these as an array of doubles.
struct Counters {
  double launch_count;
  double host_wait_count;
  double host_wait_seconds;
  double bytes_to_host;
  double bytes_to_device;
  double pinned_bytes;
  double kernel_seconds;
  double malloc_count;
};

inline Counters counters;
inline thread_local int current_device;
inline thread_local cudaError_t last_error;

// The value of every handle whose object has no state. Callers only check that it is not null.
inline void* const kOpaqueHandle = &counters;

// Guards all shared state. The mutex is never destroyed, since torch frees memory during exit.
[[nodiscard]] inline std::unique_lock<std::recursive_mutex> lock_state() {
  static auto* mutex = new std::recursive_mutex;
  return std::unique_lock(*mutex);
}

inline double read_setting(const char* variable, double default_value) {
  const char* text = std::getenv(variable);
  return text ? std::atof(text) : default_value;
}

// clock.cpp. All times are seconds on the modelled clock.
double get_host_time();
void add_host_time(double seconds);
void count_launch();
void wait_until(double time);
void wait_for_device(int device);
Stream& get_stream(void* handle);
void enqueue_work(Stream& stream, double earliest_start, double seconds);

// kernels.cpp. `compute_seconds` is a lower bound on the time of the operator that launches the kernel.
int launch_kernel(void* stream_handle, double compute_seconds = 0);

// memory.cpp
size_t get_capacity();

}  // namespace drycuda
