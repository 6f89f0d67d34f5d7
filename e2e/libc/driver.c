/* The least of a GPU driver, for a C library that is too old to load the simulator: one GPU of 80 GiB with a context. */
#include <string.h>

typedef unsigned long long number;

int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0x11, 16); return device; }
int cuCtxGetCurrent(number *context) { *context = 1; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuMemGetInfo_v2(number *free, number *total) { *free = *total = 80ULL << 30; return 0; }

int cuMemAlloc_v2(number *address, number bytes) {
  static number next = 1ULL << 40;
  *address = next;
  next += bytes;
  return 0;
}

int nvmlDeviceGetUUID(void *device, char *text, unsigned capacity) {
  strncpy(text, "GPU-11111111-1111-1111-1111-111111111111", capacity);
  return device != 0;
}

int nvmlDeviceGetMemoryInfo(void *device, number *memory) { memory[0] = 80ULL << 30; return device != 0; }
