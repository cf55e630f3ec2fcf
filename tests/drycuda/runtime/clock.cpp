// The modelled clock. Host time is the process's CPU time, plus modelled call overheads and waits.
// Each stream has the time at which its enqueued work completes.
#include <algorithm>
#include <ctime>

#include "runtime.h"

namespace drycuda {
namespace {

constexpr double kLaunchSeconds = 2.5e-6;
const double host_scale = read_setting("DRYCUDA_HOST_SCALE", 1);

double added_host_seconds;
double device_completion_time[kMaxDeviceCount];
Stream default_streams[kMaxDeviceCount];

}  // namespace

double get_host_time() {
  auto lock = lock_state();
  timespec cpu_time;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu_time);
  return (cpu_time.tv_sec + cpu_time.tv_nsec * 1e-9) * host_scale + added_host_seconds;
}

void add_host_time(double seconds) {
  auto lock = lock_state();
  added_host_seconds += seconds;
}

void count_launch() {
  auto lock = lock_state();
  added_host_seconds += kLaunchSeconds;
  counters.launch_count += 1;
}

void wait_until(double time) {
  auto lock = lock_state();
  double seconds = std::max(time - get_host_time(), 0.0);
  added_host_seconds += seconds;
  counters.host_wait_count += 1;
  counters.host_wait_seconds += seconds;
}

void wait_for_device(int device) { wait_until(device_completion_time[device]); }

Stream& get_stream(void* handle) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread) return *static_cast<Stream*>(handle);
  default_streams[current_device].device = current_device;
  return default_streams[current_device];
}

void enqueue_work(Stream& stream, double earliest_start, double seconds) {
  auto lock = lock_state();
  stream.completion_time = std::max(stream.completion_time, earliest_start) + seconds;
  device_completion_time[stream.device] = std::max(device_completion_time[stream.device], stream.completion_time);
}

EXPORT double drycuda_get_time() { return get_host_time(); }
EXPORT Counters* drycuda_get_counters() { return &counters; }

}  // namespace drycuda
