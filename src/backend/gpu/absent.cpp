// Stands in for the GPU's runtime in a build without CUDA or HIP.
#include "backend/gpu/gpu.h"
#include "base/error.h"

namespace moerun::gpu {
namespace {

[[noreturn]] void refuse() {
  throw Error("this moerun was built without CUDA: install the CUDA toolkit and build it again");
}

}  // namespace

DeviceKind built_kind(std::optional<DeviceKind> wanted) {
  if (wanted == DeviceKind::hip) {
    throw Error("this moerun has no hip backend: install ROCm and build it with `make hip`");
  }
  refuse();
}

int count_cards() {
  refuse();
}

Card find_card(int /*ordinal*/) {
  refuse();
}

std::unique_ptr<Backend> make_backend(const Device& /*device*/, const ModelDescription& /*model*/,
                                      const Capacity& /*capacity*/,
                                      const KernelPolicy& /*policy*/) {
  refuse();
}

}  // namespace moerun::gpu
