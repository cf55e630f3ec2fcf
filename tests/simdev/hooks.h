// What torch asks of a backend outside the dispatcher: generators, pinning and resizing.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>

#include "memory.h"

namespace sim {

// The CPU's generator under this device's name.
struct GeneratorImpl : at::CPUGeneratorImpl {
  explicit GeneratorImpl(int device) {
    device_ = Device(kSim, device);
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  }
};

inline at::Generator new_generator(DeviceIndex device) {
  return at::make_generator<GeneratorImpl>(device < 0 ? current_device : device);
}

struct Hooks : at::PrivateUse1HooksInterface {
  // No `override` on these four, as not every supported torch declares them.
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool isPinnedPtr(const void* address) const { return pinned_block(address) != nullptr; }
  at::Generator getNewGenerator(DeviceIndex device) const { return new_generator(device); }

  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    c10::DeviceGuard guard(storage.device());
    c10::DataPtr resized = device_allocator->allocate(nbytes);
    std::memcpy(resized.get(), storage.data(), std::min(nbytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(nbytes);
  }
};

}  // namespace sim
