// The declarations of CANN's runtime that triton-ascend's launcher and npu_utils use.
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef int aclError;
typedef void *aclrtStream, *aclrtBinHandle, *aclrtFuncHandle, *aclmdlRI;

enum { ACL_SUCCESS = 0 };
enum { ACL_RT_BINARY_LOAD_OPT_LAZY_LOAD = 1, ACL_RT_BINARY_LOAD_OPT_MAGIC };
enum { ACL_RT_BINARY_MAGIC_ELF_AICORE = 1, ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE };
enum { ACL_RT_LAUNCH_KERNEL_ATTR_DYN_UBUF_SIZE = 2 };
enum aclrtMemcpyKind { ACL_MEMCPY_HOST_TO_DEVICE = 1, ACL_MEMCPY_DEVICE_TO_HOST };
enum aclrtMemMallocPolicy { ACL_MEM_MALLOC_HUGE_FIRST, ACL_MEM_TYPE_HIGH_BAND_WIDTH };
enum aclmdlRICaptureStatus { ACL_MODEL_RI_CAPTURE_STATUS_NONE, ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE };

struct aclrtBinaryLoadOption {
  int type;
  union { uint32_t isLazyLoad, magic; } value;
};
struct aclrtBinaryLoadOptions { aclrtBinaryLoadOption *options; size_t numOpt; };
union aclrtLaunchKernelAttrValue { uint32_t localMemorySize; };
struct aclrtLaunchKernelAttr { int id; aclrtLaunchKernelAttrValue value; };
struct aclrtLaunchKernelCfg { aclrtLaunchKernelAttr *attrs; size_t numAttrs; };

extern "C" {
const char *aclrtGetSocName();
aclError aclrtSetDevice(int32_t device);
aclError aclrtCreateStream(aclrtStream *stream);
aclError aclrtDestroyStream(aclrtStream stream);
aclError aclrtSynchronizeStream(aclrtStream stream);
aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus *status, aclmdlRI *model);
aclError aclrtMalloc(void **address, size_t size, aclrtMemMallocPolicy policy);
aclError aclrtFree(void *address);
aclError aclrtMallocHost(void **address, size_t size);
aclError aclrtFreeHost(void *address);
aclError aclrtMemcpy(void *, size_t, const void *, size_t, aclrtMemcpyKind);
aclError aclrtMemcpyAsync(void *, size_t, const void *, size_t, aclrtMemcpyKind, aclrtStream);
aclError aclrtMemsetAsync(void *, size_t, int32_t, size_t, aclrtStream);
aclError aclrtGetHardwareSyncAddr(void **address);
aclError aclrtBinaryLoadFromData(const void *data, size_t size, aclrtBinaryLoadOptions *options,
                                 aclrtBinHandle *binary);
aclError aclrtBinaryGetFunction(aclrtBinHandle binary, const char *name, aclrtFuncHandle *function);
aclError aclrtLaunchKernelWithHostArgs(aclrtFuncHandle function, uint32_t block_count,
                                       aclrtStream stream, aclrtLaunchKernelCfg *config,
                                       void *arguments, size_t size, void *placeholders,
                                       size_t placeholder_count);
}
