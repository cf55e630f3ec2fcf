// Registers the simulated device, which __init__.py describes.
// This is the only translation unit, as parsing torch's headers takes most of the build's time.
// SIM_TORCH is torch's version as major * 100 + minor.
#include <ATen/core/GeneratorForPrivateuseone.h>
#include <torch/library.h>

#include <utility>

#include "fallback.h"
#include "hooks.h"
#include "streams.h"

namespace sim {

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<fallback>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", sim::empty);
  library.impl("empty_strided", sim::empty_strided);
  library.impl("_copy_from", sim::copy_from);
  library.impl("record_stream", sim::record_stream);
#if SIM_TORCH < 205
  library.impl("is_pinned", sim::is_pinned);
  library.impl("_pin_memory", sim::pin_memory);
#endif
  // These have composite kernels, which would win over the fallback.
  for (const char* name :
       {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "mse_loss",
        "silu_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<fallback>());
  }
}

TORCH_LIBRARY(sim, library) {
  c10::SetAllocator(kSim, device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::impl::DeviceGuardImplRegistrar(kSim, new GuardImpl);
#if SIM_TORCH < 206
  at::_GeneratorRegister{new_generator};  // later versions ask the hooks
#endif
  for (int device = 0; device < kDevices; device++) {
    state.generators.push_back(at::detail::createCPUGenerator(device));
  }

  library.def("get_rng", [](int64_t device) {
    Lock lock;
    return state.generators.at(device).get_state();
  });
  library.def("set_rng", [](int64_t device, Tensor rng_state) {
    Lock lock;
    state.generators.at(device).set_state(rng_state);
  });
  library.def("races", [] {
    Lock lock;
    return std::exchange(state.races, {});
  });
}

// Called through ctypes, so that dispatch modes do not see them. Python checks the device indices.
extern "C" {

int sim_current_device() {
  return current_device;
}

void sim_set_device(int device) {
  current_device = device;
}

int sim_current_stream(int device) {
  return current_streams[device];
}

void sim_set_stream(int device, int stream_id) {
  current_streams[device] = stream_id;
}

int sim_is_initialized() {
  Lock lock;
  return state.initialized;
}

void sim_set_capacity(int device, int64_t nbytes) {
  Lock lock;
  state.usage[device].capacity = nbytes;
}

int64_t sim_memory_allocated(int device) {
  Lock lock;
  return state.usage[device].current;
}

int64_t sim_max_memory_allocated(int device) {
  Lock lock;
  return state.usage[device].peak;
}

int64_t sim_bytes_copied(int device, int inward) {
  Lock lock;
  return inward ? state.usage[device].copied_in : state.usage[device].copied_out;
}

void sim_reset_peak(int device) {
  reset_peak(device);
}

}  // extern "C"

}  // namespace sim
