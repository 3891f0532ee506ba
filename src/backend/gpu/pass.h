// One step's way through one stage. It reads nothing back, so a graph can record it. With no queue
// it launches nothing, and so measures the step's scratch and lists its kernels.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "backend/gpu/arena.h"
#include "backend/gpu/kernels/stream/streams.h"
#include "backend/gpu/product_plan.h"
#include "backend/gpu/step_lists.h"
#include "backend/gpu/weight_placer.h"

namespace moerun::gpu {

constexpr KernelSet kBuiltKernels = KernelSet::MOERUN_GPU_KERNELS;

// What the blocks of a stage share between steps.
struct StageTables {
  int hidden_size = 0;
  int streams = 1;
  int* pages = nullptr;  // [slots, page_stride]: each sequence's page table.
  int page_stride = 0;
  StartStage start;  // Without what belongs to a step.
  std::vector<AttentionKind> attention_kinds;
  bool has_branch_sums = false;
  ExpertTraffic* traffic = nullptr;
  std::array<void*, 3> events{};  // For the two queues to wait for each other.
};

// A block's norms and scales, in device memory. Norms that are absent have no gain.
struct BranchFrame {
  bool is_plain = true;
  bool is_first = true;  // Of its block's branches.
  bool is_last = true;
  DeviceNorm after_branch;
  DeviceNorm after_block;
  float scale = 1;
  float stream_scale = 1;
  DeviceNorm next;           // That the next branch, block or head reads the stream through.
  DeviceNorm next_router{};  // If the next branch of this block has a router with its own norm.
  std::optional<PackedMix> next_mix{};  // That it then mixes several streams with.
};

struct PassSetting {
  std::array<Queue*, 2> queues{};  // The main one, and one beside it. Null in a rehearsal.
  Features card;
  KernelPolicy policy;
  StepLists step;
  Arena workspace{};
  bool is_factor_pending = false;         // Of the stream, as the stage before left it.
  const TokenId* last_sampled = nullptr;  // [slots]
};

class Pass {
 public:
  // The stream starts the workspace, and was normed by `norm`.
  Pass(const PassSetting& setting, const StageTables& tables, const DeviceNorm& norm);

  [[nodiscard]] const Features& card() const { return setting_.card; }
  [[nodiscard]] const KernelPolicy& policy() const { return setting_.policy; }
  [[nodiscard]] const StepLists& step() const { return setting_.step; }
  [[nodiscard]] int tokens() const { return setting_.step.shape.tokens; }
  [[nodiscard]] ProductPath dense_path() const { return dense_path_; }
  [[nodiscard]] const StageTables& tables() const { return tables_; }
  [[nodiscard]] const StartStage& start() const { return start_; }
  [[nodiscard]] const Streams& streams() const { return streams_; }
  [[nodiscard]] const TokenId* last_sampled() const { return setting_.last_sampled; }
  [[nodiscard]] float scale() const { return frame_.scale; }  // Of the branch's result.

  // For blocks.

  // It lasts until the branch ends. A block takes the same on every path, and no less for a larger
  // step, so one pass can measure it.
  template <class T>
  T* scratch(std::int64_t count) {
    return setting_.workspace.take<T>(count);
  }

  // So much for each of the step's tokens.
  template <class T>
  T* scratch_rows(std::int64_t width) {
    return scratch<T>(width * tokens());
  }

  template <class Job>
  void launch(const Job& job, const LaunchShape& shape) {
    follows_side_pass_ = false;
    if (is_rehearsal()) {
      note(name_of(job), shape);
    } else if constexpr (Job::kKernels <= kBuiltKernels) {
      launch_kernel(*setting_.queues[0], job, shape);
    }
  }

  // A dense product over the step's tokens, on the policy's path.
  [[nodiscard]] Product product_by(const PackedMatrix& weights, const Bf16* input = nullptr) const;

  // Launches the kernel that the plan has for it.
  void multiply(const Product& product);

  // Multiply the normed stream, or an input with a row for each token. The first returns
  // [tokens, projections.stride].
  float* project(const Projections& projections, ProductPath path, Order order = Order::alone,
                 const Bf16* input = nullptr);
  float* project(const Projections& projections) { return project(projections, dense_path_); }
  void project(Product product);

  // Applies the stream's pending factor, in a kernel of its own.
  void complete_norm();

  // The stream through a router's own norm.
  const Bf16* normed_by(const DeviceNorm& norm);

  // The weighted sum of each token's rows of a routed product, whose next_gain is all ones.
  const Bf16* sum_routed(const Product& product);

  // Adds a product to the branch's result, ahead of the one that ends it.
  void add_early(const Product& product);

  // Takes scratch that lasts for the whole step, before its first branch.
  void keep_staging(std::int64_t bytes);
  [[nodiscard]] std::uint8_t* staging() const { return staging_; }

  // So many blocks run beside the step's own, for most of it.
  void leave_multiprocessors(int count) { setting_.card.copying_multiprocessors = count; }

  // While set, products are followed by a kernel whose blocks need most of an SM's registers.
  void leave_registers(bool leaves) { setting_.card.next_is_large = leaves; }

  // Launches then go to the other queue.
  void swap_queues() { std::swap(setting_.queues[0], setting_.queues[1]); }

  void took_path(MoePath path) { moe_path_ = path; }

  // For the stage.

  // Starts several streams from the embedding.
  void start_streams(const std::optional<PackedMix>& mix);

  void begin_branch(const BranchFrame& frame);

  // Adds the branch's last product, and applies the next norm.
  void end_branch(const Product& product);

  // After the last branch: a pass of the same step for other blocks, in this one's free scratch.
  // Its first kernel must start the next only after its wait, and it must begin only one branch.
  // This pass's next product can then run beside it.
  [[nodiscard]] Pass begin_side_pass(const StageTables& tables, const DeviceNorm& norm) const;
  void end_side_pass(const Pass& side);

  // The shape of the kernels that give each token a block.
  [[nodiscard]] LaunchShape stream_shape() const { return row_shape(start_.stream.stride); }

  [[nodiscard]] bool is_factor_pending() const { return setting_.is_factor_pending; }
  [[nodiscard]] MoePath moe_path() const { return moe_path_; }  // Of the last block of experts.
  [[nodiscard]] std::int64_t stream_bytes() const { return stream_bytes_; }
  [[nodiscard]] std::int64_t scratch_bytes() const { return setting_.workspace.peak(); }

  // With no queue: the kernels before the first branch, and those of each branch.
  [[nodiscard]] const std::vector<std::vector<std::string>>& notes() const { return notes_; }

 private:
  [[nodiscard]] bool is_rehearsal() const { return setting_.queues[0] == nullptr; }
  void note(const char* kernel, const LaunchShape& shape);
  [[nodiscard]] LaunchShape row_shape(int width) const;
  void spread(SpreadResult::Way way, const StoredParts& parts, const std::optional<PackedMix>& mix);

  // A stream of these values whose norm nothing reads.
  ResidualStream unread_stream(float* values);

  // Adds the product to `stream` as it ends, if it can; or else stores and returns its parts.
  StoredParts add_or_store(Product product, const ResidualStream& stream, float scale);

  PassSetting setting_;
  const StageTables& tables_;
  ProductPath dense_path_;
  StartStage start_;
  Streams streams_;
  std::int64_t stream_bytes_ = 0;
  float* branch_sums_ = nullptr;
  Bf16* router_input_ = nullptr;
  bool has_router_input_ = false;   // Whether the branch before wrote it.
  bool follows_side_pass_ = false;  // Whether nothing has been launched since one.
  std::uint8_t* staging_ = nullptr;
  std::int64_t shared_scratch_bytes_ = 0;
  DeviceNorm norm_;  // That the stream's `normed` was made with.
  BranchFrame frame_;
  MoePath moe_path_ = MoePath::none;
  std::vector<std::vector<std::string>> notes_{1};
};

}  // namespace moerun::gpu
