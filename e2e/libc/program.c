/* A program that is linked with -lcuda and -lnvidia-ml, and prints what they tell it. */
#include <stdio.h>

typedef unsigned long long number;

int cuDriverGetVersion(int *version);
int cuMemGetInfo_v2(number *free, number *total);
int cuMemAlloc_v2(number *address, number bytes);
int nvmlDeviceGetMemoryInfo(void *device, number *memory);

int main(void) {
  int version = 0, got = 0, status;
  number free, total, address, memory[3];
  if (cuDriverGetVersion(&version) || cuMemGetInfo_v2(&free, &total)) return 1;
  while ((status = cuMemAlloc_v2(&address, 1ULL << 30)) == 0 && got < 100) got++;
  if (nvmlDeviceGetMemoryInfo(0, memory)) return 1;
  printf("version %d, total %llu, error %d after %d, used %llu\n", version, total >> 30, status, got, memory[2] >> 30);
  return 0;
}
