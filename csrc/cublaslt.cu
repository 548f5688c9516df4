// Computes output = x @ weight.T + bias + residual as one cuBLASLt GEMM, behind a C interface for cublaslt.py.
// No function allocates device memory or synchronizes, so a CUDA graph can capture it.

#include <cublasLt.h>

#include <initializer_list>

#define RETURN_IF_FAILED(call)                                                          \
  do {                                                                                  \
    if (cublasStatus_t status = (call); status != CUBLAS_STATUS_SUCCESS) return status; \
  } while (false)

// The properties that all calls with one weight share. Matrices are row-major and contiguous. Unused pointers are null.
struct Gemm {
  int64_t n, k;
  cudaDataType_t operand_type, output_type;
  uint64_t workspace_bytes;
  const void* weight;        // [n, k]
  const void* weight_scale;  // [n] float32, for FP8 operands
  const void* bias;          // [n]
};

constexpr int ATTRIBUTE_COUNT = CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID + 1;

struct Algorithm {
  cublasLtMatmulAlgo_t opaque;
  int32_t attributes[ATTRIBUTE_COUNT];  // its identity, indexed by cublasLtMatmulAlgoConfigAttributes_t
};

namespace {

constexpr uint32_t ALIGNMENT = 16;
constexpr int MAX_ALGORITHM_COUNT = 16;

// The handle belongs to the device that is current at the first call. A process uses only one device.
struct Handle {
  cublasLtHandle_t value = nullptr;
  cublasStatus_t status = cublasLtCreate(&value);
};

const Handle& get_handle() {
  static const Handle instance;
  return instance;
}

template <typename T>
cublasStatus_t set_attribute(cublasLtMatmulDescOpaque_t& operation, cublasLtMatmulDescAttributes_t attribute, T value) {
  return cublasLtMatmulDescSetAttribute(&operation, attribute, &value, sizeof value);
}

template <typename T>
cublasStatus_t set_attribute(cublasLtMatmulPreferenceOpaque_t& preference,
                             cublasLtMatmulPreferenceAttributes_t attribute, T value) {
  return cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value);
}

// cuBLASLt is column-major, so it sees every matrix transposed and computes output.T = weight @ x.T:
// A is the weight, B is x, C is the residual and D the result. It is also the only layout that supports FP8.
struct Descriptors {
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t weight, x, output;
};

cublasStatus_t describe_scales([[maybe_unused]] const Gemm& gemm, [[maybe_unused]] const void* x_scale,
                               [[maybe_unused]] Descriptors& descriptors) {
#if CUBLAS_VERSION >= 120900
  const int32_t per_row_mode = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
  RETURN_IF_FAILED(set_attribute(descriptors.operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, per_row_mode));
  RETURN_IF_FAILED(set_attribute(descriptors.operation, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, per_row_mode));
  RETURN_IF_FAILED(set_attribute(descriptors.operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.weight_scale));
  RETURN_IF_FAILED(set_attribute(descriptors.operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, x_scale));
  return set_attribute(descriptors.operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
#else
  return CUBLAS_STATUS_NOT_SUPPORTED;
#endif
}

cublasStatus_t describe_matmul(const Gemm& gemm, int64_t token_count, const void* x_scale, Descriptors& descriptors) {
  // The pedantic type excludes TF32 and emulation, which environment variables could otherwise enable.
  const auto compute_type = gemm.operand_type == CUDA_R_32F ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F;
  RETURN_IF_FAILED(cublasLtMatmulDescInit(&descriptors.operation, compute_type, CUDA_R_32F));
  RETURN_IF_FAILED(set_attribute(descriptors.operation, CUBLASLT_MATMUL_DESC_TRANSA, int32_t{CUBLAS_OP_T}));
  if (gemm.bias) {
    RETURN_IF_FAILED(
        set_attribute(descriptors.operation, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS}));
    RETURN_IF_FAILED(set_attribute(descriptors.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias));
  }
  if (gemm.weight_scale) RETURN_IF_FAILED(describe_scales(gemm, x_scale, descriptors));
  RETURN_IF_FAILED(cublasLtMatrixLayoutInit(&descriptors.weight, gemm.operand_type, gemm.k, gemm.n, gemm.k));
  RETURN_IF_FAILED(cublasLtMatrixLayoutInit(&descriptors.x, gemm.operand_type, gemm.k, token_count, gemm.k));
  return cublasLtMatrixLayoutInit(&descriptors.output, gemm.output_type, gemm.n, token_count, gemm.n);
}

cublasStatus_t describe_search(const Gemm& gemm, cublasLtMatmulPreferenceOpaque_t& preference) {
  RETURN_IF_FAILED(cublasLtMatmulPreferenceInit(&preference));
  for (auto attribute : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                         CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    RETURN_IF_FAILED(set_attribute(preference, attribute, ALIGNMENT));
  }
  // Split-K is excluded: it either reduces in place, or needs a workspace that grows with the token count.
  RETURN_IF_FAILED(
      set_attribute(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_NONE}));
  return set_attribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, gemm.workspace_bytes);
}

cublasStatus_t read_algorithm(const cublasLtMatmulAlgo_t& opaque, Algorithm& algorithm) {
  algorithm = {opaque, {}};
  for (int index = 0; index < ATTRIBUTE_COUNT; ++index) {
    const auto attribute = static_cast<cublasLtMatmulAlgoConfigAttributes_t>(index);
    // The two shape attributes have 16 bits. They fill the low half, since CUDA's hosts are little-endian.
    size_t size = attribute >= CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID ? sizeof(uint16_t) : sizeof(int32_t);
    RETURN_IF_FAILED(
        cublasLtMatmulAlgoConfigGetAttribute(&opaque, attribute, &algorithm.attributes[index], size, &size));
  }
  return CUBLAS_STATUS_SUCCESS;
}

// Describes `gemm` with placeholder addresses of the minimum alignment. cuBLASLt infers an alignment from the
// addresses in a descriptor, and the result of a search or check must not depend on where a tensor was allocated.
cublasStatus_t describe_with_placeholders(Gemm gemm, int64_t token_count, Descriptors& descriptors) {
  const auto* placeholder = reinterpret_cast<const void*>(uintptr_t{ALIGNMENT});
  for (const void** vector : {&gemm.bias, &gemm.weight_scale}) {
    if (*vector) *vector = placeholder;
  }
  RETURN_IF_FAILED(describe_matmul(gemm, token_count, placeholder, descriptors));
  return get_handle().status;
}

bool are_aligned(std::initializer_list<const void*> addresses) {
  for (const void* address : addresses) {
    if (reinterpret_cast<uintptr_t>(address) % ALIGNMENT) return false;
  }
  return true;
}

}  // namespace

extern "C" {

const char* muap_status_name(cublasStatus_t status) { return cublasLtGetStatusName(status); }

// Writes up to `max_count` algorithms in the heuristic's order of speed, and sets `count` to their number.
// The search depends on which pointers of `gemm` are null, and not on their values.
cublasStatus_t muap_search(const Gemm* gemm, int64_t token_count, int max_count, Algorithm* algorithms, int* count) {
  *count = 0;
  if (max_count > MAX_ALGORITHM_COUNT) return CUBLAS_STATUS_INVALID_VALUE;
  Descriptors descriptors;
  cublasLtMatmulPreferenceOpaque_t preference;
  RETURN_IF_FAILED(describe_with_placeholders(*gemm, token_count, descriptors));
  RETURN_IF_FAILED(describe_search(*gemm, preference));
  cublasLtMatmulHeuristicResult_t results[MAX_ALGORITHM_COUNT] = {};
  int result_count = 0;
  RETURN_IF_FAILED(cublasLtMatmulAlgoGetHeuristic(get_handle().value, &descriptors.operation, &descriptors.weight,
                                                  &descriptors.x, &descriptors.output, &descriptors.output, &preference,
                                                  max_count, results, &result_count));
  for (int index = 0; index < result_count; ++index) {
    if (results[index].state != CUBLAS_STATUS_SUCCESS) continue;
    RETURN_IF_FAILED(read_algorithm(results[index].algo, algorithms[*count]));
    ++*count;
  }
  return CUBLAS_STATUS_SUCCESS;
}

// Succeeds if `algorithm` supports `token_count`. The result holds for every weight of this shape and type.
cublasStatus_t muap_check(const Gemm* gemm, const Algorithm* algorithm, int64_t token_count) {
  if (token_count == 0) return CUBLAS_STATUS_NOT_SUPPORTED;
  Descriptors descriptors;
  RETURN_IF_FAILED(describe_with_placeholders(*gemm, token_count, descriptors));
  cublasLtMatmulHeuristicResult_t requirements = {};
  RETURN_IF_FAILED(cublasLtMatmulAlgoCheck(get_handle().value, &descriptors.operation, &descriptors.weight,
                                           &descriptors.x, &descriptors.output, &descriptors.output, &algorithm->opaque,
                                           &requirements));
  return requirements.workspaceSize <= gemm->workspace_bytes ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

// Requires that muap_check has succeeded for `token_count`. `x` is [token_count, k], `x_scale` is float32
// [token_count], and `residual` and `output` are [token_count, n]. Returns CUBLAS_STATUS_NOT_SUPPORTED if an address
// is not aligned.
cublasStatus_t muap_multiply(const Gemm* gemm, const Algorithm* algorithm, int64_t token_count, const void* x,
                             const void* x_scale, const void* residual, void* output, void* workspace,
                             cudaStream_t stream) {
  if (!are_aligned({x, x_scale, residual, gemm->weight, gemm->weight_scale, gemm->bias})) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  Descriptors descriptors;
  RETURN_IF_FAILED(describe_matmul(*gemm, token_count, x_scale, descriptors));
  const float alpha = 1;
  const float beta = residual ? 1 : 0;
  return cublasLtMatmul(get_handle().value, &descriptors.operation, &alpha, gemm->weight, &descriptors.weight, x,
                        &descriptors.x, &beta, residual ? residual : output, &descriptors.output, output,
                        &descriptors.output, &algorithm->opaque, workspace, gemm->workspace_bytes, stream);
}

}  // extern "C"
