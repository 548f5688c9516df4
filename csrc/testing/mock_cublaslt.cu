// Implements on the CPU, as their documentation defines them, the cuBLASLt calls that need a device. The descriptor
// functions remain those of the real library. The mock has five algorithms:
//   1 supports any size.
//   2 supports only an odd number of columns in D, which is the token count.
//   3 needs 1 MiB of workspace for each column of D.
//   4 reduces in place.
//   5 needs 256-byte alignment.

#include <cublasLt.h>
#include <cuda_fp8.h>

#include <cstring>

extern "C" {
int mock_search_count = 0;
int mock_check_count = 0;
int mock_idle = 0;  // if set, cublasLtMatmul validates its arguments and does not compute the product
// The arguments of the last cublasLtMatmul.
int32_t mock_compute_type = 0;
uint64_t mock_algorithm_id = 0;
cudaStream_t mock_stream = nullptr;
// The status that a search or a product returns.
cublasStatus_t mock_status = CUBLAS_STATUS_SUCCESS;
}

namespace {

template <typename T, typename Getter, typename Descriptor, typename Attribute>
T get_attribute(Getter getter, Descriptor descriptor, Attribute attribute) {
  T value{};
  size_t written_bytes;
  if (getter(descriptor, attribute, &value, sizeof value, &written_bytes) != CUBLAS_STATUS_SUCCESS) abort();
  return value;
}

#define OPERATION(T, name) get_attribute<T>(cublasLtMatmulDescGetAttribute, operation, CUBLASLT_MATMUL_DESC_##name)
#define LAYOUT(T, name) get_attribute<T>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_##name)
#define PREFERENCE(name) \
  get_attribute<uint32_t>(cublasLtMatmulPreferenceGetAttribute, preference, CUBLASLT_MATMUL_PREF_##name)

float load_element(const void* data, uint32_t type, int64_t index) {
  if (type == CUDA_R_16F) return static_cast<const __half*>(data)[index];
  if (type == CUDA_R_16BF) return static_cast<const __nv_bfloat16*>(data)[index];
  if (type == CUDA_R_8F_E4M3) return float(static_cast<const __nv_fp8_e4m3*>(data)[index]);
  return static_cast<const float*>(data)[index];
}

void store_element(void* data, uint32_t type, int64_t index, float value) {
  if (type == CUDA_R_16F) static_cast<__half*>(data)[index] = value;
  if (type == CUDA_R_16BF) static_cast<__nv_bfloat16*>(data)[index] = value;
  if (type == CUDA_R_32F) static_cast<float*>(data)[index] = value;
}

// A column-major matrix. `row_count` and `column_count` apply after any transposition.
struct Matrix {
  uint32_t type;
  int64_t row_count, column_count, leading_dimension;
  bool transposed, valid;

  Matrix(cublasLtMatrixLayout_t layout, int32_t op = CUBLAS_OP_N)
      : type(LAYOUT(uint32_t, TYPE)),
        row_count(LAYOUT(int64_t, ROWS)),
        column_count(LAYOUT(int64_t, COLS)),
        leading_dimension(LAYOUT(int64_t, LD)),
        transposed(op == CUBLAS_OP_T),
        valid(leading_dimension >= row_count) {
    if (transposed) std::swap(row_count, column_count);
  }
  int64_t get_offset(int64_t i, int64_t j) const {
    return transposed ? j + i * leading_dimension : i + j * leading_dimension;
  }
  float load_at(const void* data, int64_t i, int64_t j) const { return load_element(data, type, get_offset(i, j)); }
};

float get_scale(const float* scales, int32_t mode, int64_t index) {
  return scales ? scales[mode == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F ? index : 0] : 1;
}

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t*) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preference, int max_count,
                                              cublasLtMatmulHeuristicResult_t results[], int* count) {
  ++mock_search_count;
  *count = 0;
  for (uint64_t id = 1; id <= 5 && *count < max_count; ++id) {
    if (id == 4 && !(PREFERENCE(REDUCTION_SCHEME_MASK) & CUBLASLT_REDUCTION_SCHEME_INPLACE)) continue;
    if (id == 5 && PREFERENCE(MIN_ALIGNMENT_B_BYTES) < 256) continue;
    results[(*count)++] = {{{id}}, 0, CUBLAS_STATUS_SUCCESS, 1, {}};
  }
  return mock_status;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute, void* value,
                                                    size_t size, size_t*) {
  const bool is_16_bit =
      attribute == CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID || attribute == CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID;
  if (size != (is_16_bit ? 2u : 4u)) return CUBLAS_STATUS_INVALID_VALUE;
  const uint64_t result = attribute == CUBLASLT_ALGO_CONFIG_ID ? algorithm->data[0] : uint64_t{attribute};
  std::memcpy(value, &result, size);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                       cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d_layout,
                                       const cublasLtMatmulAlgo_t* algorithm,
                                       cublasLtMatmulHeuristicResult_t* requirements) {
  ++mock_check_count;
  const int64_t token_count = Matrix(d_layout).column_count;
  requirements->workspaceSize = algorithm->data[0] == 3 ? token_count << 20 : 0;
  return algorithm->data[0] == 2 && token_count % 2 == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}

// D = alpha * scaled op(A) @ op(B) + beta * C + bias, with a bias for each row of D.
cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha, const void* a_data,
                              cublasLtMatrixLayout_t a_layout, const void* b_data, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void* c_data, cublasLtMatrixLayout_t c_layout, void* d_data,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  const Matrix a(a_layout, OPERATION(int32_t, TRANSA));
  const Matrix b(b_layout, OPERATION(int32_t, TRANSB));
  const Matrix c(c_layout), d(d_layout);
  const bool shapes_match = a.column_count == b.row_count && a.row_count == d.row_count &&
                            b.column_count == d.column_count && c.row_count == d.row_count;
  if (!(shapes_match && a.valid && b.valid && c.valid && d.valid && workspace)) return CUBLAS_STATUS_INVALID_VALUE;
  if (a.type == CUDA_R_8F_E4M3 && (!a.transposed || b.transposed)) return CUBLAS_STATUS_NOT_SUPPORTED;
  static_cast<char*>(workspace)[workspace_bytes - 1] = 1;  // The workspace must be writable to its end.
  mock_compute_type = OPERATION(int32_t, COMPUTE_TYPE);
  mock_algorithm_id = algorithm->data[0];
  mock_stream = stream;
  if (mock_idle) return mock_status;
  const bool has_bias = OPERATION(uint32_t, EPILOGUE) == CUBLASLT_EPILOGUE_BIAS;
  const float alpha_value = load_element(alpha, CUDA_R_32F, 0);
  const float beta_value = load_element(beta, CUDA_R_32F, 0);
  for (int64_t i = 0; i < d.row_count; ++i) {
    for (int64_t j = 0; j < d.column_count; ++j) {
      float total = 0;
      for (int64_t k = 0; k < a.column_count; ++k) total += a.load_at(a_data, i, k) * b.load_at(b_data, k, j);
      total *= alpha_value * get_scale(OPERATION(const float*, A_SCALE_POINTER), OPERATION(int32_t, A_SCALE_MODE), i);
      total *= get_scale(OPERATION(const float*, B_SCALE_POINTER), OPERATION(int32_t, B_SCALE_MODE), j);
      if (beta_value != 0) total += beta_value * c.load_at(c_data, i, j);
      if (has_bias) total += load_element(OPERATION(const void*, BIAS_POINTER), d.type, i);
      store_element(d_data, d.type, d.get_offset(i, j), total);
    }
  }
  return mock_status;
}
