// Versions, errors, contexts, and the lookup of driver functions by name.
#include <dlfcn.h>

#include <utility>

#include "runtime.h"

namespace drycuda {
namespace {

int return_not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

STUB(cudaRuntimeGetVersion, int* version) {
  *version = CUDART_VERSION;
  return 0;
}
STUB(cudaDriverGetVersion, int* version) { return stub_cudaRuntimeGetVersion(version); }
STUB(cuDriverGetVersion, int* version) { return stub_cudaRuntimeGetVersion(version); }

STUB(cudaGetLastError) { return std::exchange(last_error, cudaSuccess); }
STUB(cudaPeekAtLastError) { return last_error; }

STUB(cuGetErrorString, int error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "drycuda has no stub for this function";
  return 0;
}

// torch looks up many functions that it never calls, so a missing one fails only when it is called.
STUB(cuGetProcAddress_v2, const char* name, void** function, int /*version*/, uint64_t /*flags*/, int* status) {
  Dl_info library;
  dladdr(&counters, &library);
  void* stub = dlsym(dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
  *function = stub ? stub : reinterpret_cast<void*>(return_not_supported);
  if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return 0;
}

STUB(cudaGetDriverEntryPointByVersion, const char* name, void** function, int version, uint64_t flags, int* status) {
  return stub_cuGetProcAddress_v2(name, function, version, flags, status);
}

STUB(cuCtxGetCurrent, void** context) {
  *context = kOpaqueHandle;
  return 0;
}
STUB(cuDevicePrimaryCtxRetain, void** context) { return stub_cuCtxGetCurrent(context); }

STUB(cuDevicePrimaryCtxGetState, int /*device*/, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return 0;
}

NO_OP_STUB(cuInit)
NO_OP_STUB(cuCtxSetCurrent)
NO_OP_STUB(cuCtxGetLimit)
NO_OP_STUB(cuCtxSetLimit)

}  // namespace drycuda
