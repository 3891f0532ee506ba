#include "backend/gpu_sharing.h"

#include <dlfcn.h>

#include <array>
#include <cstdint>

namespace moerun {
namespace {

constexpr int kSuccess = 0;
constexpr int kAbsent = -1;
constexpr int kListTooShort = 7;  // NVML_ERROR_INSUFFICIENT_SIZE

// A process's record, with room to spare: its size differs between drivers, and we read none.
using ProcessRecord = std::array<std::uint64_t, 8>;

class Library {
 public:
  explicit Library(const char* name) : handle_(dlopen(name, RTLD_LAZY | RTLD_NODELETE)) {}
  ~Library() {
    if (handle_ != nullptr) {
      dlclose(handle_);
    }
  }
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  // Returns the function's status. The arguments must have exactly its parameters' types.
  template <class... Arguments>
  int call(const char* name, Arguments... arguments) const {
    void* function = handle_ == nullptr ? nullptr : dlsym(handle_, name);
    return function == nullptr ? kAbsent
                               : reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }

 private:
  void* handle_;
};

// In a container NVML's process ids are the host's, so ours cannot be picked out: count them.
bool has_several_processes(const Library& nvml, const char* bus_id) {
  void* gpu = nullptr;
  if (nvml.call("nvmlDeviceGetHandleByPciBusId_v2", bus_id, &gpu) != kSuccess) {
    return false;
  }
  std::array<ProcessRecord, 64> records{};
  unsigned count = records.size();
  const int status = nvml.call("nvmlDeviceGetComputeRunningProcesses_v3", gpu, &count,
                               static_cast<void*>(records.data()));
  return status == kListTooShort || (status == kSuccess && count > 1);
}

}  // namespace

bool is_shared(const Device& device, const DriverLibraries& libraries) {
  if (device.kind != DeviceKind::cuda) {
    return false;
  }
  // CUDA and NVML number the cards differently, but agree on their places on the bus.
  const Library cuda(libraries.cuda);
  const Library nvml(libraries.nvml);
  int card = 0;
  std::array<char, 32> bus_id{};
  if (cuda.call("cuDeviceGet", &card, device.cards.at(0).ordinal) != kSuccess ||
      cuda.call("cuDeviceGetPCIBusId", bus_id.data(), int{bus_id.size()}, card) != kSuccess ||
      nvml.call("nvmlInit_v2") != kSuccess) {
    return false;
  }
  const bool shared = has_several_processes(nvml, bus_id.data());
  nvml.call("nvmlShutdown");
  return shared;
}

}  // namespace moerun
