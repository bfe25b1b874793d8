// A libcuda.so.1 with no GPU behind it. It checks TMA descriptors by the driver's documented rules, and hands each
// launch to `on_launch`. libcuda.py builds it against the cuda.h that Triton ships.
#include <stdint.h>
#include <string.h>

#include "cuda.h"

void (*on_launch)(CUfunction function, CUstream stream, const unsigned *grid_block_shared, int pdl, void **parameters);

int encodings;  // how many descriptors have been encoded

// What we keep in a descriptor's 128 opaque bytes. The last dimension comes first, as the driver wants.
struct Descriptor {
  uint64_t address, element_bytes, rank, sizes[3], stride_bytes[3], box[3];
};

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  static const uint64_t bytes_of_type[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  if (type > 12 || rank < 1 || rank > 3 || (uintptr_t)map % 64 || (uintptr_t)address % 16)
    return CUDA_ERROR_INVALID_VALUE;
  struct Descriptor kept = {(uintptr_t)address, bytes_of_type[type], rank};
  uint64_t row_bytes = box[0] * kept.element_bytes;
  if (row_bytes % 16 || (swizzle && row_bytes > 16u << swizzle)) return CUDA_ERROR_INVALID_VALUE;
  for (unsigned i = 0; i < rank; i++) {
    if (!sizes[i] || sizes[i] > 1ull << 32 || !box[i] || box[i] > 256) return CUDA_ERROR_INVALID_VALUE;
    if (i && (strides[i - 1] % 16 || strides[i - 1] >= 1ull << 40)) return CUDA_ERROR_INVALID_VALUE;
    kept.sizes[i] = sizes[i];
    kept.stride_bytes[i] = i ? strides[i - 1] : kept.element_bytes;
    kept.box[i] = box[i];
  }
  encodings++;
  memset(map, 0, sizeof *map);
  memcpy(map, &kept, sizeof kept);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  int pdl = 0;
  for (unsigned i = 0; i < config->numAttrs; i++)
    pdl |= config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  if (on_launch) on_launch(function, config->hStream, &config->gridDimX, pdl, parameters);
  return CUDA_SUCCESS;
}

static uintptr_t handles;
#define HANDLE(out) { *(uintptr_t *)out = ++handles; return CUDA_SUCCESS; }
#define ANSWER(out, value) { *out = value; return CUDA_SUCCESS; }
#define NOTHING { return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext *context) HANDLE(context)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) HANDLE(context)
CUresult cuModuleLoadData(CUmodule *module, const void *image) HANDLE(module)
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) HANDLE(function)
CUresult cuCtxGetDevice(CUdevice *device) ANSWER(device, 0)
CUresult cuDeviceGet(CUdevice *device, int ordinal) ANSWER(device, ordinal)
CUresult cuDriverGetVersion(int *version) ANSWER(version, 13030)
CUresult cuGetErrorString(CUresult error, const char **text) ANSWER(text, "the stand-in refuses this")
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) ANSWER(value, 0)
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) ANSWER(status, 0)
CUresult cuPointerGetAttribute(void *data, CUpointer_attribute what, CUdeviceptr at) ANSWER((CUdeviceptr *)data, at)
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute what, CUfunction function)
    ANSWER(value, what == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute what, CUdevice device)
    ANSWER(value, what == CU_DEVICE_ATTRIBUTE_WARP_SIZE ? 32 : 232448)  // an H100's shared memory
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *what, void **data, CUdeviceptr at) NOTHING
CUresult cuCtxSetCurrent(CUcontext context) NOTHING
CUresult cuCtxSetLimit(CUlimit limit, size_t value) NOTHING
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute what, int value) NOTHING
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) NOTHING
CUresult cuModuleUnload(CUmodule module) NOTHING
