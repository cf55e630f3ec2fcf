// Device selection and the properties of an H100 SXM, through the runtime, the driver and NVML.
#include "runtime.h"

namespace drycuda {
namespace {

constexpr cudaDeviceProp kProperties = [] {
  cudaDeviceProp properties{.name = "H100 (drycuda)"};
  properties.major = 9;
  properties.multiProcessorCount = 132;
  properties.warpSize = 32;
  properties.l2CacheSize = 50 << 20;
  properties.maxThreadsPerBlock = properties.maxThreadsDim[0] = properties.maxThreadsDim[1] = 1024;
  properties.maxThreadsDim[2] = 64;
  properties.maxGridSize[0] = 2147483647;
  properties.maxGridSize[1] = properties.maxGridSize[2] = 65535;
  properties.maxThreadsPerMultiProcessor = 2048;
  properties.maxBlocksPerMultiProcessor = 32;
  properties.regsPerBlock = properties.regsPerMultiprocessor = 65536;
  properties.sharedMemPerBlock = 48 << 10;
  properties.sharedMemPerBlockOptin = 227 << 10;
  properties.sharedMemPerMultiprocessor = 228 << 10;
  return properties;
}();

// The runtime and the driver number their attributes alike.
int get_attribute(int attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return kProperties.major;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return kProperties.multiProcessorCount;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return kProperties.warpSize;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return kProperties.l2CacheSize;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return kProperties.maxThreadsPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: return kProperties.maxThreadsDim[0];
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return kProperties.maxThreadsDim[1];
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return kProperties.maxThreadsDim[2];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return kProperties.maxGridSize[0];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return kProperties.maxGridSize[1];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return kProperties.maxGridSize[2];
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return kProperties.maxThreadsPerMultiProcessor;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return kProperties.regsPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return kProperties.regsPerMultiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return kProperties.sharedMemPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return kProperties.sharedMemPerBlockOptin;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return kProperties.sharedMemPerMultiprocessor;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;         // kHz
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;  // kHz
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return 1;
    default: return 0;
  }
}

}  // namespace

STUB(cudaGetDeviceCount, int* count) {
  *count = read_setting("DRYCUDA_DEVICES", 1);
  return 0;
}
STUB(nvmlDeviceGetCount_v2, int* count) { return stub_cudaGetDeviceCount(count); }

STUB(cudaGetDevice, int* device) {
  *device = current_device;
  return 0;
}
STUB(cuCtxGetDevice, int* device) { return stub_cudaGetDevice(device); }

STUB(cudaSetDevice, int device) {
  current_device = device;
  return 0;
}

STUB(cuDeviceGet, int* device, int index) {
  *device = index;
  return 0;
}

STUB(cudaGetDeviceProperties, cudaDeviceProp* properties) {
  *properties = kProperties;
  properties->totalGlobalMem = get_capacity();
  return 0;
}

STUB(cudaDeviceGetAttribute, int* value, int attribute) {
  *value = get_attribute(attribute);
  return 0;
}
STUB(cuDeviceGetAttribute, int* value, int attribute) { return stub_cudaDeviceGetAttribute(value, attribute); }

STUB(cudaDeviceCanAccessPeer, int* can_access) {
  *can_access = 1;
  return 0;
}
NO_OP_STUB(cudaDeviceEnablePeerAccess)

STUB(nvmlDeviceGetComputeRunningProcesses, void* /*device*/, unsigned* count) {
  *count = 0;
  return 0;
}

NO_OP_STUB(nvmlInit)
NO_OP_STUB(nvmlInit_v2)
NO_OP_STUB(nvmlDeviceGetHandleByPciBusId_v2)
NO_OP_STUB(nvmlDeviceGetGpuFabricInfoV)
NO_OP_STUB(nvmlDeviceGetNvLinkRemoteDeviceType)
NO_OP_STUB(nvmlDeviceGetNvLinkRemotePciInfo_v2)
NO_OP_STUB(nvmlSystemGetCudaDriverVersion_v2)

}  // namespace drycuda
