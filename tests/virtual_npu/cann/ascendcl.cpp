// A stub of libascendcl, and of the three functions with which npu_utils reaches torch-npu.
// The calls that a launch needs go to the callbacks of runtime.py. Every other call aborts.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>

#define UNSUPPORTED(name)                                        \
  void name() {                                                  \
    std::fputs("the virtual NPU has no " #name "\n", stderr);    \
    std::abort();                                                \
  }

extern "C" {
const char *soc_name;
uint64_t (*load_binary)(const void *data, size_t size);
int (*launch_kernel)(uint64_t binary, uint32_t block_count, const void *arguments, size_t size);
void *(*allocate_workspace)(uint64_t size);
void (*release_workspace)(void *address);

const char *aclrtGetSocName() { return soc_name; }
int aclrtSetDevice(int32_t) { return 0; }
int MsprofRegisterCallback() { return 0; }

int aclrtGetHardwareSyncAddr(void **address) {
  static uint64_t registers;
  *address = &registers;
  return 0;
}

int aclrtBinaryLoadFromData(const void *data, size_t size, void *, uint64_t *binary) {
  *binary = load_binary(data, size);
  return 0;
}

int aclrtBinaryGetFunction(uint64_t binary, const char *, uint64_t *function) {
  *function = binary;
  return 0;
}

int aclrtLaunchKernelWithHostArgs(uint64_t function, uint32_t block_count, void *, void *,
                                  const void *arguments, size_t size) {
  return launch_kernel(function, block_count, arguments, size);
}

void *triton_allocate_workspace_on_stream(uint64_t size, void *) { return allocate_workspace(size); }
void triton_release_workspace(void *address) { release_workspace(address); }
void triton_async_launch(std::function<int()> *task, const char *) { (*task)(); }

UNSUPPORTED(aclrtCreateStream) UNSUPPORTED(aclrtDestroyStream) UNSUPPORTED(aclrtSynchronizeStream)
UNSUPPORTED(aclrtMalloc) UNSUPPORTED(aclrtFree) UNSUPPORTED(aclmdlRICaptureGetInfo)
UNSUPPORTED(aclrtMallocHost) UNSUPPORTED(aclrtFreeHost)
UNSUPPORTED(aclrtMemcpy) UNSUPPORTED(aclrtMemcpyAsync) UNSUPPORTED(aclrtMemsetAsync)
UNSUPPORTED(MsprofGetHashId) UNSUPPORTED(MsprofSysCycleTime) UNSUPPORTED(MsprofReportApi)
UNSUPPORTED(MsprofReportCompactInfo) UNSUPPORTED(MsprofReportAdditionalInfo)
}
