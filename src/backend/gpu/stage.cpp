#include "backend/gpu/stage.h"

#include <algorithm>

#include "backend/gpu/uploader.h"

namespace moerun::gpu {
namespace {

// Past this many, the graphs are dropped and recorded again as steps need them.
constexpr std::size_t kMaxGraphs = 256;

}  // namespace

Stage::Stage(const Device& device, const ModelDescription& model, const Capacity& capacity,
             int index, TokenId* last_sampled)
    : card_(device.cards.at(index)),
      queue_(card_),
      last_sampled_(last_sampled),
      page_tables_(capacity.slots),
      caught_up_(make_event()) {
  const MemoryNeed need = stage_need(card_, model, capacity, index);
  const auto own_bytes =
      round_up<std::int64_t>(sizeof(TokenId) * capacity.slots, Arena::kAlignment);
  memory_ = allocate_on_device(need.total() + own_bytes);
  queue_.zero(memory_.get(), need.total() + own_bytes);
  Arena all(memory_.get(), need.total() + own_bytes);
  Arena weights(all.take<std::uint8_t>(need.weights), need.weights);
  Arena cache(all.take<std::uint8_t>(need.cache), need.cache);
  stream_ = all.take<std::uint8_t>(need.scratch);
  workspace_ = {stream_, need.scratch};
  if (last_sampled_ == nullptr) {
    last_sampled_ = all.take<TokenId>(capacity.slots);
  }

  Uploader uploader(queue_, device.threads);
  model_.emplace(model, capacity, index, weights, cache, &uploader);
  for (int slot = 0; model_->head() && slot < capacity.slots; ++slot) {
    begin_sampling(slot, {}, {});
  }
  const std::int64_t table_bytes = sizeof(int) * capacity.slots * model_->tables().page_stride;
  for (int i = 0; i < kMaxQueuedSteps; ++i) {
    tickets_.push_back({allocate_pinned(most_list_bytes(capacity)),
                        allocate_on_device(most_list_bytes(capacity)), allocate_pinned(table_bytes),
                        make_event()});
  }
  queue_.wait();
  least_free_bytes_ = free_device_bytes();
}

// A queued step may still write to pinned memory.
Stage::~Stage() {
  static_cast<void>(cudaStreamSynchronize(queue_.stream()));
}

void Stage::set_policy(const KernelPolicy& policy) {
  policy_ = policy;
  queue_.set_tier(policy.tier);
}

void Stage::begin_sampling(int slot, const SamplingRule& rule, std::span<const TokenUse> uses) {
  queue_.select();
  const Sampler& sampler = model_->head()->sampler();
  queue_.copy(sampler.rules + slot, &rule, sizeof rule);
  if (!uses.empty()) {
    queue_.copy(sampler.uses + slot * uses.size(), uses.data(), uses.size_bytes());
  }
}

MoePath Stage::submit(Step step, int ticket, const StepOutputs& outputs, Stage* before) {
  if (before != nullptr) {
    // The stream crosses with its norm, which would round differently if it were computed again.
    before->follow(*this);
    before->queue_.copy(stream_, before->stream_, before->outcome_.stream_bytes);
    follow(*before);
  }
  queue_.select();
  const Ticket& own = tickets_[ticket];
  for (const StepSequence& sequence : step) {
    upload_pages(sequence, own);
  }
  const StepLists lists = write_lists(step, own.host_lists.get(), own.device_lists.get());
  queue_.copy_ahead(own.device_lists.get(), own.host_lists.get(), lists.bytes);
  const PassSetting setting{&queue_,    {card_, policy_.tier},
                            policy_,    lists,
                            workspace_, before != nullptr && before->outcome_.is_factor_pending};
  // Prefill's kernels outlast their launches, and logits are read back as they are made.
  const bool repeats = lists.shape.long_sequences == 0 && lists.shape.logit_rows == 0;
  outcome_ = repeats ? replay(ticket, setting, outputs) : run(setting, outputs);
  check(cudaEventRecord(own.ended.get(), queue_.stream()), "queueing a step");
  return outcome_.moe_path;
}

void Stage::follow(Stage& other) {
  other.queue_.select();
  check(cudaEventRecord(other.caught_up_.get(), other.queue_.stream()), "joining two cards");
  queue_.select();
  check(cudaStreamWaitEvent(queue_.stream(), other.caught_up_.get(), 0), "joining two cards");
}

void Stage::await(int ticket) const {
  check(cudaEventSynchronize(tickets_[ticket].ended.get()), "running a step");
}

void Stage::add_to(BackendReport& report) const {
  queue_.select();
  std::int64_t distinct_experts = 0;
  check(cudaMemcpy(&distinct_experts, model_->tables().distinct_experts, sizeof distinct_experts,
                   cudaMemcpyDeviceToHost),
        "reading the count of experts");
  report.distinct_experts += distinct_experts;
  report.peak_memory_bytes =
      std::max(report.peak_memory_bytes,
               card_.free_bytes - std::min(least_free_bytes_, free_device_bytes()));
}

// Brings the sequence's row of the device's page tables up to date.
void Stage::upload_pages(const StepSequence& sequence, const Ticket& ticket) {
  std::vector<int>& known = page_tables_[sequence.slot];
  const std::span<const int> pages = sequence.pages;
  const auto same = std::ranges::mismatch(pages, known).in1 - pages.begin();
  if (same == std::ssize(pages)) {
    return;
  }
  known.assign(pages.begin(), pages.end());
  const std::int64_t row = std::int64_t{sequence.slot} * model_->tables().page_stride;
  int* staged = reinterpret_cast<int*>(ticket.host_tables.get()) + row;
  const std::span<const int> changed = pages.subspan(same);
  std::ranges::copy(changed, staged);
  queue_.copy(model_->tables().pages + row + same, staged, changed.size_bytes());
}

void Stage::copy_part(std::span<const CacheParts> memory, int from, int to) {
  queue_.select();
  for (const auto& [start, bytes] : memory) {
    queue_.copy(start + to * bytes, start + from * bytes, bytes);
  }
}

Stage::Outcome Stage::run(const PassSetting& setting, const StepOutputs& outputs) {
  Pass pass = model_->run(setting, last_sampled_);
  const Outcome outcome{pass.moe_path(), pass.is_factor_pending(), pass.stream_bytes()};
  if (!model_->head()) {
    return outcome;
  }
  const Head& head = *model_->head();
  const StepLists& lists = setting.step;
  Sampler sampler = head.sampler();
  sampler.logits = head.take_logits(pass);
  if (lists.shape.sampled_rows > 0) {
    sampler.stages = outputs.stages;
    sampler.last_sampled = last_sampled_;
    sampler.delivered = outputs.sampled;
    head.sample(pass, sampler);
  }
  const std::size_t row_bytes = sizeof(float) * sampler.vocab_size;
  for (int first = 0; first < lists.shape.logit_rows; first += Head::kLogitRowsAtOnce) {
    const int count = std::min(Head::kLogitRowsAtOnce, lists.shape.logit_rows - first);
    head.write_logits(pass, lists.logit_rows + first, count, sampler.logits);
    check(cudaMemcpy2DAsync(outputs.logits + std::int64_t{first} * sampler.vocab_size, row_bytes,
                            sampler.logits, sizeof(float) * sampler.stride, row_bytes, count,
                            cudaMemcpyDeviceToHost, queue_.stream()),
          "reading logits");
  }
  return outcome;
}

Stage::Outcome Stage::replay(int ticket, const PassSetting& setting, const StepOutputs& outputs) {
  if (recordings_.size() > kMaxGraphs) {
    recordings_.clear();
  }
  Recording& recording = recordings_[{ticket, policy_, setting.step.shape, outputs.stages}];
  if (!recording.graph) {
    recording.graph = queue_.record([&] { recording.outcome = run(setting, outputs); });
  }
  check(cudaGraphLaunch(recording.graph.get(), queue_.stream()), "launching a graph");
  return recording.outcome;
}

}  // namespace moerun::gpu
