// Kernel launches. A launch takes the minimum kernel time; operator_costs.cpp adds the rest as its operator returns.
#include <algorithm>

#include "runtime.h"

namespace drycuda {
namespace {

struct CallConfiguration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  void* stream;
};

thread_local CallConfiguration call_configuration;
thread_local Stream* last_launch_stream;
thread_local double pending_compute_seconds;
thread_local long thread_launch_count;

}  // namespace

int launch_kernel(void* stream_handle, double compute_seconds) {
  auto lock = lock_state();
  count_launch();
  thread_launch_count += 1;
  pending_compute_seconds += compute_seconds;
  last_launch_stream = &get_stream(stream_handle);
  enqueue_work(*last_launch_stream, get_host_time(), kMinKernelSeconds);
  counters.kernel_seconds += kMinKernelSeconds;
  return 0;
}

EXPORT long drycuda_get_thread_launch_count() { return thread_launch_count; }

// Extends this thread's latest launch by `seconds`, or by the pending matrix products' time if that is longer.
EXPORT void drycuda_add_operator_time(double seconds) {
  auto lock = lock_state();
  seconds = std::max(seconds, pending_compute_seconds);
  pending_compute_seconds = 0;
  enqueue_work(*last_launch_stream, 0, seconds);
  counters.kernel_seconds += seconds;
}

// Kernels compiled by nvcc.

STUB(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  call_configuration = {grid, block, shared_bytes, stream};
  return 0;
}

STUB(__cudaPopCallConfiguration, dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = call_configuration.grid;
  *block = call_configuration.block;
  *shared_bytes = call_configuration.shared_bytes;
  *stream = call_configuration.stream;
  return 0;
}

STUB(__cudaGetKernel, const void** kernel, const void* function) {
  *kernel = function;
  return 0;
}

STUB(__cudaLaunchKernel, void*, dim3, dim3, void**, size_t, void* stream) { return launch_kernel(stream); }
STUB(cudaLaunchKernel, void*, dim3, dim3, void**, size_t, void* stream) { return launch_kernel(stream); }
STUB(cudaLaunchKernelExC, const cudaLaunchConfig_t* config) { return launch_kernel(config->stream); }

STUB(cudaFuncGetAttributes, cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return 0;
}

STUB(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int* block_count) {
  *block_count = 2;
  return 0;
}

NO_OP_STUB(cudaFuncSetAttribute)

// Kernels compiled at run time, by torch's jiterator and by Triton.

STUB(cuModuleLoad, void** handle) {
  *handle = kOpaqueHandle;
  return 0;
}
STUB(cuModuleLoadData, void** module) { return stub_cuModuleLoad(module); }
STUB(cuModuleGetFunction, void** function) { return stub_cuModuleLoad(function); }

STUB(cuFuncGetAttribute, int* value, int attribute) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return 0;
}

STUB(cuLaunchKernel, void*, int, int, int, int, int, int, int, void* stream) { return launch_kernel(stream); }
STUB(cuLaunchKernelEx, const CUlaunchConfig* config) { return launch_kernel(config->hStream); }

NO_OP_STUB(cuModuleUnload)
NO_OP_STUB(cuFuncSetAttribute)
NO_OP_STUB(cuFuncSetCacheConfig)
NO_OP_STUB(cuOccupancyMaxActiveClusters)
NO_OP_STUB(cuTensorMapEncodeTiled)
NO_OP_STUB(cuTensorMapEncodeIm2col)

}  // namespace drycuda
