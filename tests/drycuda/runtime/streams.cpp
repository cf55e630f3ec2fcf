// Streams, events and synchronization.
#include <algorithm>

#include "runtime.h"

namespace drycuda {
namespace {

struct Event {
  double completion_time = 0;
};

int query_completion(double completion_time) {
  return completion_time <= get_host_time() ? cudaSuccess : cudaErrorNotReady;
}

}  // namespace

STUB(cudaStreamCreate, Stream** stream) {
  *stream = new Stream{.device = current_device};
  return 0;
}
STUB(cudaStreamCreateWithFlags, Stream** stream) { return stub_cudaStreamCreate(stream); }
STUB(cudaStreamCreateWithPriority, Stream** stream) { return stub_cudaStreamCreate(stream); }
NO_OP_STUB(cudaStreamDestroy)

STUB(cudaDeviceGetStreamPriorityRange, int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return 0;
}

STUB(cudaStreamGetPriority, void* /*stream*/, int* priority) {
  *priority = 0;
  return 0;
}

STUB(cudaStreamQuery, void* stream) { return query_completion(get_stream(stream).completion_time); }

STUB(cudaStreamSynchronize, void* stream) {
  wait_until(get_stream(stream).completion_time);
  return 0;
}

STUB(cudaDeviceSynchronize) {
  wait_for_device(current_device);
  return 0;
}

STUB(cudaStreamWaitEvent, void* stream, Event* event) {
  enqueue_work(get_stream(stream), event->completion_time, 0);
  return 0;
}

// Graph capture is not supported.
STUB(cudaStreamIsCapturing, void* /*stream*/, int* status) {
  *status = cudaStreamCaptureStatusNone;
  return 0;
}
STUB(cudaStreamGetCaptureInfo, void* stream, int* status) { return stub_cudaStreamIsCapturing(stream, status); }
STUB(cuStreamIsCapturing, void* stream, int* status) { return stub_cudaStreamIsCapturing(stream, status); }
NO_OP_STUB(cudaThreadExchangeStreamCaptureMode)

STUB(cudaEventCreate, Event** event) {
  *event = new Event;
  return 0;
}
STUB(cudaEventCreateWithFlags, Event** event) { return stub_cudaEventCreate(event); }

STUB(cudaEventDestroy, Event* event) {
  delete event;
  return 0;
}

STUB(cudaEventRecord, Event* event, void* stream) {
  auto lock = lock_state();
  event->completion_time = std::max(get_stream(stream).completion_time, get_host_time());
  return 0;
}
STUB(cudaEventRecordWithFlags, Event* event, void* stream) { return stub_cudaEventRecord(event, stream); }

STUB(cudaEventQuery, Event* event) { return query_completion(event->completion_time); }

STUB(cudaEventSynchronize, Event* event) {
  wait_until(event->completion_time);
  return 0;
}

STUB(cudaEventElapsedTime, float* milliseconds, Event* start, Event* end) {
  *milliseconds = (end->completion_time - start->completion_time) * 1e3;
  return 0;
}

}  // namespace drycuda
