// Ownership of the GPU's resources, and the launch of a kernel.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <type_traits>
#include <unordered_map>

#include "backend/card.h"
#include "backend/gpu/kernels/common/launch.h"
#include "backend/gpu/vendor.h"

namespace moerun::gpu {

// Throws an Error that says what was being done.
void check(cudaError_t status, const char* action);

template <auto kRelease>
struct Releaser {
  template <class T>
  void operator()(T* handle) const {
    static_cast<void>(kRelease(handle));
  }
};

template <class Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<kRelease>>;

using DeviceMemory = Owned<std::uint8_t*, cudaFree>;
using PinnedMemory = Owned<std::uint8_t*, cudaFreeHost>;  // Kernels can address it too.
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

// Makes a GPU the current one of this thread.
void select_device(int ordinal);

// Throws OutOfMemory if the card has no room.
DeviceMemory allocate_on_device(std::int64_t bytes);
PinnedMemory allocate_pinned(std::int64_t bytes);
Event make_event();
std::int64_t free_device_bytes();

// A stream on a card, and the tier that its kernels may use.
class Queue {
 public:
  // The blocks of an urgent one start before those of others.
  explicit Queue(const Card& card, bool is_urgent = false);

  // Makes its card the current one of this thread, as the other methods need.
  void select() const { select_device(card_.ordinal); }

  void set_tier(Tier tier) { tier_ = tier; }
  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }

  // On the sm90 tier the kernel may start before the one ahead of it ends: see wait_for_inputs.
  void launch(const void* kernel, const LaunchShape& shape, void* arguments);

  // Between any two kinds of memory. Pageable host memory may be reused as soon as this returns.
  void copy(void* to, const void* from, std::size_t bytes);
  // From pinned memory, at once and beside the kernels that are queued, none of which may use `to`.
  // What is queued next sees it.
  void copy_ahead(void* to, const void* from, std::size_t bytes);

  void zero(void* memory, std::int64_t bytes);
  void wait();

  // Records what `launches` queues, and runs none of it.
  Graph record(const std::function<void()>& launches);

 private:
  void launch_in_tensor_tier(const void* kernel, const LaunchShape& shape, void* arguments);

  Card card_;
  Stream stream_;
  Stream copy_stream_;
  Event copied_;
  Tier tier_ = Tier::portable;
  std::unordered_map<const void*, int> static_shared_bytes_;  // Of the kernels launched so far.
};

}  // namespace moerun::gpu
