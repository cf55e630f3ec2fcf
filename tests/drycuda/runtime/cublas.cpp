// cuBLAS and cuBLASLt. A matrix product's time is its FLOPs at the throughput of its data type.
#include <library_types.h>

#include <cstring>

#include "runtime.h"

namespace drycuda {
namespace {

// In FLOPs per second.
constexpr double kHalfThroughput = 700e12;
constexpr double kTf32Throughput = 350e12;
constexpr double kFloatThroughput = 50e12;

// From cuBLAS's headers.
constexpr int kMathModeMask = 0xf;
constexpr int kTf32TensorOpMath = 3;
constexpr int kCompute32fFastTf32 = 77;
constexpr int kLayoutBatchCountAttribute = 5;
constexpr size_t kHeuristicResultBytes = 96;

struct MatrixLayout {
  int data_type;
  uint64_t row_count;
  uint64_t column_count;
  int batch_size = 1;
};

struct MatmulDescriptor {
  int compute_type;
};

// torch has one handle per thread, so the handle's state is thread-local.
thread_local void* handle_stream;
thread_local int handle_math_mode;

int launch_product(void* stream, double multiplication_count, int data_type, bool uses_tf32) {
  double throughput = data_type != CUDA_R_32F ? kHalfThroughput : uses_tf32 ? kTf32Throughput : kFloatThroughput;
  return launch_kernel(stream, 2 * multiplication_count / throughput);
}

int launch_gemm(double m, double n, double k, int batch_size, int data_type) {
  bool uses_tf32 = (handle_math_mode & kMathModeMask) == kTf32TensorOpMath;
  return launch_product(handle_stream, m * n * k * batch_size, data_type, uses_tf32);
}

}  // namespace

STUB(cublasCreate_v2, void** handle) {
  *handle = new int;  // torch keys workspaces by handle, so each must be distinct
  return 0;
}

STUB(cublasSetStream_v2, void* /*handle*/, void* stream) {
  handle_stream = stream;
  return 0;
}

STUB(cublasSetMathMode, void* /*handle*/, int mode) {
  handle_math_mode = mode;
  return 0;
}

STUB(cublasGetMathMode, void* /*handle*/, int* mode) {
  *mode = handle_math_mode;
  return 0;
}

STUB(cublasGetPointerMode_v2, void* /*handle*/, int* mode) {
  *mode = 0;
  return 0;
}

NO_OP_STUB(cublasDestroy_v2)
NO_OP_STUB(cublasSetWorkspace_v2)
NO_OP_STUB(cublasSetPointerMode_v2)
NO_OP_STUB(cublasSetSmCountTarget)

// The handle, two transposition flags, the sizes and alpha.
#define GEMM_PREFIX void*, int, int, int m, int n, int k, void*
// A pointer, for Ex a data type, the leading dimension and the batch stride.
#define STRIDED_MATRIX void*, int, long
#define STRIDED_MATRIX_EX(data_type) void*, int data_type, int, long

STUB(cublasSgemm_v2, GEMM_PREFIX) { return launch_gemm(m, n, k, 1, CUDA_R_32F); }
STUB(cublasDgemm_v2, GEMM_PREFIX) { return launch_product(handle_stream, 1.0 * m * n * k, CUDA_R_32F, false); }
STUB(cublasGemmEx, GEMM_PREFIX, void* /*a*/, int a_type) { return launch_gemm(m, n, k, 1, a_type); }

STUB(cublasSgemmStridedBatched, GEMM_PREFIX, STRIDED_MATRIX, STRIDED_MATRIX, void* /*beta*/, STRIDED_MATRIX,
     int batch_size) {
  return launch_gemm(m, n, k, batch_size, CUDA_R_32F);
}

STUB(cublasGemmStridedBatchedEx, GEMM_PREFIX, STRIDED_MATRIX_EX(a_type), STRIDED_MATRIX_EX(b_type), void* /*beta*/,
     STRIDED_MATRIX_EX(c_type), int batch_size) {
  return launch_gemm(m, n, k, batch_size, a_type);
}

// These cost only their memory traffic.
STUB(cublasDgemmStridedBatched) { return launch_kernel(handle_stream); }
STUB(cublasSgemv_v2) { return launch_kernel(handle_stream); }
STUB(cublasDgemv_v2) { return launch_kernel(handle_stream); }
STUB(cublasSdot_v2) { return launch_kernel(handle_stream); }
STUB(cublasDdot_v2) { return launch_kernel(handle_stream); }
STUB(cublasDotEx) { return launch_kernel(handle_stream); }

// cuBLASLt.

STUB(cublasLtMatmulDescCreate, MatmulDescriptor** descriptor, int compute_type) {
  *descriptor = new MatmulDescriptor{compute_type};
  return 0;
}

STUB(cublasLtMatmulDescDestroy, MatmulDescriptor* descriptor) {
  delete descriptor;
  return 0;
}

STUB(cublasLtMatrixLayoutCreate, MatrixLayout** layout, int data_type, uint64_t row_count, uint64_t column_count) {
  *layout = new MatrixLayout{data_type, row_count, column_count};
  return 0;
}

STUB(cublasLtMatrixLayoutDestroy, MatrixLayout* layout) {
  delete layout;
  return 0;
}

STUB(cublasLtMatrixLayoutSetAttribute, MatrixLayout* layout, int attribute, const int* value) {
  if (attribute == kLayoutBatchCountAttribute) layout->batch_size = *value;
  return 0;
}

STUB(cublasLtMatmulPreferenceCreate, void** preference) {
  *preference = kOpaqueHandle;
  return 0;
}

STUB(cublasLtMatmulAlgoGetHeuristic, void*, void*, void*, void*, void*, void*, void*, int, void* result,
     int* result_count) {
  std::memset(result, 0, kHeuristicResultBytes);
  *result_count = 1;
  return 0;
}

STUB(cublasLtMatmul, void* /*handle*/, MatmulDescriptor* descriptor, void* /*alpha*/, void*, MatrixLayout* a, void*,
     MatrixLayout* /*b*/, void* /*beta*/, void*, MatrixLayout* /*c*/, void*, MatrixLayout* d, void* /*algorithm*/,
     void* /*workspace*/, size_t, void* stream) {
  // A has m * k elements whether or not it is transposed, and D has n columns.
  double multiplication_count = 1.0 * a->row_count * a->column_count * d->column_count * d->batch_size;
  return launch_product(stream, multiplication_count, a->data_type, descriptor->compute_type == kCompute32fFastTf32);
}

NO_OP_STUB(cublasLtMatmulDescSetAttribute)
NO_OP_STUB(cublasLtMatmulPreferenceDestroy)
NO_OP_STUB(cublasLtMatmulPreferenceSetAttribute)

}  // namespace drycuda
