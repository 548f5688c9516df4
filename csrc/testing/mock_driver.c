// A mock of the functions in libcuda.so.1 that Triton calls. Kernels load and launch, but do not execute.
// It rejects the tensor maps that the real driver would reject, and counts the loaded modules and the launches.

#include <stdint.h>
#include <string.h>

#include "cuda.h"

uint64_t mock_launch_count;
uint64_t mock_module_count;
// The last launch: its module's id, three grid dimensions and thread count, then the low 32 bits of each argument.
uint32_t mock_last_launch[16];
int mock_argument_count;  // how many arguments mock_last_launch records
int mock_shared_bytes;    // the maximum shared memory of one thread block

#define DEFINE_NO_OP(name, ...) \
  CUresult name(__VA_ARGS__) { return CUDA_SUCCESS; }

DEFINE_NO_OP(cuCtxGetDevice, CUdevice* device)
DEFINE_NO_OP(cuCtxGetLimit, size_t* value, CUlimit limit)
DEFINE_NO_OP(cuCtxSetCurrent, CUcontext context)
DEFINE_NO_OP(cuCtxSetLimit, CUlimit limit, size_t value)
DEFINE_NO_OP(cuDeviceGet, CUdevice* device, int ordinal)
DEFINE_NO_OP(cuDevicePrimaryCtxRetain, CUcontext* context, CUdevice device)
DEFINE_NO_OP(cuFuncSetAttribute, CUfunction function, CUfunction_attribute attribute, int value)
DEFINE_NO_OP(cuFuncSetCacheConfig, CUfunction function, CUfunc_cache config)
DEFINE_NO_OP(cuModuleUnload, CUmodule module)

// torch also calls this function, and must find no GPU.
CUresult cuInit(unsigned flags) { return CUDA_ERROR_NO_DEVICE; }

CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = "the mock driver rejected the call";
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = (CUcontext)1;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? mock_shared_bytes : 1;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule)__atomic_add_fetch(&mock_module_count, 1, __ATOMIC_RELAXED);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* result, CUpointer_attribute attribute, CUdeviceptr address) {
  *(CUdeviceptr*)result = address;
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  int is_valid = (uintptr_t)address % 16 == 0;
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    is_valid &= sizes[axis] > 0 && box[axis] <= 256 && (axis == 0 || strides[axis - 1] % 16 == 0);
  }
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  const uint32_t header[] = {(uintptr_t)function, config->gridDimX, config->gridDimY, config->gridDimZ,
                             config->blockDimX};
  memcpy(mock_last_launch, header, sizeof header);
  for (int index = 0; index < mock_argument_count; ++index) memcpy(&mock_last_launch[5 + index], arguments[index], 4);
  ++mock_launch_count;
  return function ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}
