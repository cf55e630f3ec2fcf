// The current device, streams and events. An event is a copy of its stream's clock.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace sim {

struct GuardImpl : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kSim; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kSim, current_device); }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) {
      current_device = device.index();
    }
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  // No `override`, as not every supported torch declares it.
  void synchronizeDevice(const DeviceIndex device) const {
    Lock lock;
    host_wait_for_device(device < 0 ? current_device : device);
  }

  // ---- streams

  static Stream make_stream(int device, int stream_id) {
    return Stream(Stream::UNSAFE, Device(kSim, device), stream_id);
  }
  Stream getStream(Device device) const noexcept override {
    int index = index_of(device);
    return make_stream(index, current_streams[index]);
  }
  Stream getDefaultStream(Device device) const override { return make_stream(index_of(device), 0); }
  // Side streams come from a pool in turn, as in CUDA.
  Stream getNewStream(Device device, int /*priority*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(!minimal, "the minimal sim device has no side streams");
    Lock lock;
    int index = index_of(device);
    int turn = state.streams_handed_out[index]++;
    return make_stream(index, 1 + turn % (kStreamsPerDevice - 1));
  }
  Stream exchangeStream(Stream stream) const noexcept override {
    Stream previous = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return previous;
  }
  bool queryStream(const Stream& stream) const override {
    Lock lock;
    return host_poll(clock_of(queue_of(stream)));
  }
  void synchronizeStream(const Stream& stream) const override {
    Lock lock;
    host_wait(clock_of(queue_of(stream)));
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    record_use(pointer, stream);
  }

  // ---- events, which are null until first recorded

  void record(void** event, const Stream& stream, const DeviceIndex, const c10::EventFlag) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(!minimal, "the minimal sim device has no events");
    Lock lock;
    if (!*event) {
      *event = new Clock;
    }
    tick(queue_of(stream));
    *static_cast<Clock*>(*event) = clock_of(queue_of(stream));
  }
  void block(void* event, const Stream& stream) const override {
    Lock lock;
    if (event) {
      join(clock_of(queue_of(stream)), *static_cast<Clock*>(event));
    }
  }
  bool queryEvent(void* event) const override {
    Lock lock;
    return !event || host_poll(*static_cast<Clock*>(event));
  }
  void synchronizeEvent(void* event) const override {
    Lock lock;
    if (event) {
      host_wait(*static_cast<Clock*>(event));
    }
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
};

}  // namespace sim
