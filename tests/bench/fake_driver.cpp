// Stands in for both libcuda and NVML, on a machine whose GPU number N has N processes.
#include <cstdio>
#include <cstdlib>

extern "C" {

int cuDeviceGet(int* card, int ordinal) {
  *card = ordinal;
  return 0;
}

int cuDeviceGetPCIBusId(char* bus_id, int size, int card) {
  std::snprintf(bus_id, size, "%d", card);
  return 0;
}

int nvmlInit_v2() {
  return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, void** gpu) {
  static unsigned processes = 0;
  processes = std::strtoul(bus_id, nullptr, 10);
  *gpu = &processes;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void* gpu, unsigned* count, void* /*records*/) {
  const unsigned room = *count;
  *count = *static_cast<unsigned*>(gpu);
  return *count > room ? 7 : 0;
}
}
