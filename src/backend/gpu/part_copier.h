#pragma once

#include <memory>
#include <vector>

#include "backend/gpu/host_memory.h"
#include "backend/gpu/runtime.h"

namespace moerun::gpu {

// Copies a stage's part of slots, or of pages. Those numbered from `on_card` up are in the host's
// memory, which is taken as they are first written.
class PartCopier {
 public:
  PartCopier(std::vector<CacheParts> parts, int on_card, Queue& queue, PinQuota& quota);

  // Not both are on the host.
  void copy(int from, int to);

 private:
  // Its parts together, and where a kernel finds them if it can.
  std::pair<std::uint8_t*, std::uint8_t*> on_host(int number);

  std::vector<CacheParts> parts_;
  DeviceMemory device_parts_;
  std::int64_t bytes_ = 0;  // Of all the parts of one.
  int on_card_;
  Queue& queue_;
  PinQuota& quota_;
  std::vector<std::unique_ptr<HostMemory>> shelves_;
};

}  // namespace moerun::gpu
