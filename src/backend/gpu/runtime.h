// Ownership of the GPU's resources, and the launch of a kernel.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <type_traits>
#include <unordered_map>

#include "backend/gpu/vendor.h"
#include "backend/kernel_choice.h"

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

DeviceMemory allocate_on_device(std::int64_t bytes);
PinnedMemory allocate_pinned(std::int64_t bytes);
Event make_event();
std::int64_t free_device_bytes();

// Hands out parts of one allocation. With no memory behind it, it only counts, so the code that
// lays memory out also says how much is needed.
class Arena {
 public:
  explicit Arena(std::uint8_t* base = nullptr) : base_(base) {}

  template <class T>
  T* take(std::int64_t count) {
    return reinterpret_cast<T*>(take_bytes(count * static_cast<std::int64_t>(sizeof(T))));
  }
  [[nodiscard]] std::int64_t used() const { return used_; }

 private:
  std::uint8_t* take_bytes(std::int64_t bytes);

  std::uint8_t* base_;
  std::int64_t used_ = 0;
};

struct LaunchShape {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  int cluster_blocks = 1;  // Along z.
};

// A stream on the current device, and the tier that its kernels may use.
class Queue {
 public:
  Queue();

  void set_tier(Tier tier) { tier_ = tier; }
  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }
  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }
  // Of a block. Hopper's own kernels aside, it is what an RTX 30 has, so that any card tests that.
  [[nodiscard]] int max_shared_bytes() const;
  [[nodiscard]] bool has_bulk_copies() const { return tier_ == Tier::sm90; }
  [[nodiscard]] bool has_clusters() const { return tier_ == Tier::sm90; }
  [[nodiscard]] bool has_wgmma() const { return is_hopper_ && tier_ == Tier::sm90; }

  // On the sm90 tier the kernel may start before the one ahead of it ends: see wait_for_inputs.
  template <class Arguments>
  void launch(void (*kernel)(Arguments), const LaunchShape& shape, Arguments arguments) {
    launch_untyped(reinterpret_cast<const void*>(kernel), shape, &arguments);
  }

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
  void launch_untyped(const void* kernel, const LaunchShape& shape, void* arguments);
  void launch_in_tensor_tier(const void* kernel, const LaunchShape& shape, void* arguments);

  Stream stream_;
  Stream copy_stream_;
  Event copied_;
  Tier tier_ = Tier::portable;
  bool is_hopper_ = false;
  int multiprocessors_ = 0;
  int device_shared_bytes_ = 0;
  std::unordered_map<const void*, int> static_shared_bytes_;  // Of the kernels launched so far.
};

}  // namespace moerun::gpu
