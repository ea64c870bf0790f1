// The declarations of CANN's profiler that triton-ascend's launcher uses. It is never enabled.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum {
  MSPROF_GE_TASK_TYPE_AIV, MSPROF_GE_TASK_TYPE_AI_CORE,
  MSPROF_GE_TASK_TYPE_MIX_AIC, MSPROF_GE_TASK_TYPE_MIX_AIV,
  MSPROF_GE_TENSOR_TYPE_INPUT, MSPROF_GE_TENSOR_TYPE_OUTPUT,
  MSPROF_REPORT_NODE_LEVEL, MSPROF_REPORT_NODE_LAUNCH_TYPE, MSPROF_REPORT_NODE_BASIC_INFO_TYPE,
  MSPROF_REPORT_NODE_CONTEXT_ID_INFO_TYPE, MSPROF_REPORT_NODE_TENSOR_INFO_TYPE,
};
#define MSPROF_ADDTIONAL_INFO_DATA_LENGTH 232
#define MSPROF_GE_TENSOR_DATA_NUM 5
#define MSPROF_GE_TENSOR_DATA_SHAPE_LEN 8

struct MsprofCommandHandle { uint64_t profSwitch; uint32_t type; };
struct MsprofApi { uint64_t level, magicNumber, type, threadId, beginTime, endTime, itemId; };
struct MsprofAdditionalInfo { uint64_t level, type, threadId, timeStamp; char data[512]; };
struct MsprofContextIdInfo { uint64_t opName; uint32_t ctxIdNum, ctxIds[4]; };
struct MsprofCompactInfo {
  uint64_t level, magicNumber, type, threadId, timeStamp;
  struct { struct { uint64_t opName, opType, taskType, blockDim; } nodeBasicInfo; } data;
};
struct MsprofTensorInfo {
  uint64_t opName;
  uint32_t tensorNum;
  struct { uint32_t tensorType, format, dataType, shape[8]; } tensorData[5];
};

extern "C" {
uint64_t MsprofGetHashId(char *name, size_t length);
int MsprofReportCompactInfo(int flag, void *data, size_t size);
int MsprofReportAdditionalInfo(int flag, void *data, size_t size);
}
