// The operators that the device implements itself: allocation and copies.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "memory.h"

namespace sim {

using at::Tensor;

constexpr c10::DispatchKeySet kSimKeys(c10::DispatchKey::PrivateUse1);
constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

// A CPU tensor over the same memory, which it does not own.
inline Tensor cpu_alias(const Tensor& tensor) {
  at::TensorOptions options(tensor.dtype());
  if (!tensor.numel()) {
    return at::empty(tensor.sizes(), options);
  }
  Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

inline Tensor empty(
    c10::IntArrayRef sizes,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<Device> device,
    std::optional<bool> /*pin_memory*/,
    std::optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(sizes, device_allocator, kSimKeys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<Device> device,
    std::optional<bool> /*pin_memory*/) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(
      sizes, strides, device_allocator, kSimKeys, c10::dtype_or_default(dtype));
}

// A copy that can run at any later time. It holds the blocks, not the tensors, so frees are not delayed.
struct Copy {
  Tensor source;
  Tensor target;
  BlockRef source_block;
  BlockRef target_block;

  void operator()() const {
    // A deferred copy runs inside someone else's call: hide it from autograd and dispatch modes.
    c10::impl::ForceDispatchKeyGuard guard(
        c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::python_ks);
    target.copy_(source);
  }
};

inline Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (!target.numel()) {
    return target;
  }
  Copy copy{cpu_alias(source), cpu_alias(target), block_of(source), block_of(target)};
  Lock lock;
  bool with_host = source.is_cpu() || target.is_cpu();
  int queue = current_queue((source.is_cpu() ? target : source).device().index());
  // As in CUDA, a copy between devices orders the current streams of both.
  int peer_queue = with_host ? queue : current_queue(target.device().index());

  join(clock_of(queue), clock_of(peer_queue));
  int64_t now = tick(queue);
  note_access(source, queue, /*writes=*/false, "copy_");
  note_access(target, queue, /*writes=*/true, "copy_");
  join(clock_of(peer_queue), clock_of(queue));

  if (source.is_cpu()) {
    state.usage[target.device().index()].copied_in += target.nbytes();
  } else if (target.is_cpu()) {
    state.usage[source.device().index()].copied_out += source.nbytes();
  }

  bool pinned = with_host && (source.is_cpu() ? copy.source_block : copy.target_block);
  if (non_blocking && pinned) {
    Clock awaited = clock_of(queue);
    awaited[queue] = 0;  // its own queue runs in order anyway
    auto run = [copy, awaited] {
      run_until(awaited);
      copy();
    };
    state.queues[queue].deferred.push_back({now, run});
    return target;
  }
  if (with_host) {
    host_wait(clock_of(queue));
  } else {
    run_until(clock_of(queue));
  }
  copy();
  return target;
}

inline void record_stream(Tensor& tensor, Stream stream) {
  record_use(tensor.storage().data_ptr(), stream);
}

#if SIM_TORCH < 205
// Pinning is an operator of each backend here; later versions go through the hooks.
inline bool is_pinned(const Tensor& tensor, std::optional<Device>) {
  return tensor.is_cpu() && block_of(tensor);
}

inline Tensor pin_memory(const Tensor& tensor, std::optional<Device>) {
  Tensor pinned = at::detail::empty_strided_generic(
      tensor.sizes(), tensor.strides(), pinned_allocator, kCpuKeys, tensor.scalar_type());
  return pinned.copy_(tensor);
}
#endif

}  // namespace sim
