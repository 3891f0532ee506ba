#include "backend/gpu/stage.h"

#include <algorithm>
#include <chrono>

#include "backend/gpu/uploader.h"

namespace moerun::gpu {
namespace {

// Past this many, the graphs are dropped and recorded again as steps need them.
constexpr std::size_t kMaxGraphs = 256;

}  // namespace

Stage::Stage(const Device& device, const ModelDescription& model, const Capacity& capacity,
             int index, TokenId* last_sampled, PinQuota& quota)
    : card_(device.cards.at(index)),
      queue_(card_),
      side_queue_(card_, /*is_urgent=*/true),
      events_{make_event(), make_event(), make_event()},
      pool_pages_(capacity.pages),
      last_sampled_(last_sampled),
      page_tables_(capacity.slots),
      caught_up_(make_event()) {
  load(device, model, capacity, index, quota);
  lister_.emplace(model_->tables().attention_kinds, card_.multiprocessors, capacity);
  if (model_->draft_head()) {
    drafts_.emplace(*model_, card_, capacity);
  }
  slots_.emplace(model_->slot_parts(), capacity.slots, queue_, quota);
  pages_.emplace(model_->page_parts(), capacity.pages, queue_, quota);
  for (int slot = 0; model_->head() && slot < capacity.slots; ++slot) {
    begin_sampling(slot, {}, {}, {});
  }
  const std::int64_t table_bytes = sizeof(int) * capacity.slots * model_->tables().page_stride;
  for (int i = 0; i < kMaxQueuedSteps; ++i) {
    tickets_.push_back({allocate_pinned(lister_->most_bytes()),
                        allocate_on_device(lister_->most_bytes()), allocate_pinned(table_bytes),
                        make_event()});
  }
  queue_.wait();
  least_free_bytes_ = free_device_bytes();
}

void Stage::load(const Device& device, const ModelDescription& model, const Capacity& capacity,
                 int index, PinQuota& quota) {
  const auto [need, most_missed] = stage_need(card_, model, capacity, index);
  const std::int64_t bytes =
      need.total() + round_up<std::int64_t>(sizeof(TokenId) * capacity.slots, Arena::kAlignment);
  memory_ = allocate_on_device(bytes);
  queue_.zero(memory_.get(), bytes);
  Arena all(memory_.get(), bytes);
  Arena weights(all.take<std::uint8_t>(need.weights), need.weights);
  Arena cache(all.take<std::uint8_t>(need.cache), need.cache);
  stream_ = all.take<std::uint8_t>(need.scratch);
  workspace_ = {stream_, need.scratch};
  if (last_sampled_ == nullptr) {
    last_sampled_ = all.take<TokenId>(capacity.slots);
  }
  if (need.host > 0) {
    homes_.emplace(most_missed, quota, device.threads);
  }
  Uploader uploader(queue_, device.threads, homes_ ? &*homes_ : nullptr,
                    {stream_, static_cast<std::size_t>(need.scratch)});
  model_.emplace(model, capacity, index, weights, cache, &uploader,
                 std::array<void*, 3>{events_[0].get(), events_[1].get(), events_[2].get()});
  if (homes_) {
    model_->expert_caches().write_berths(model_->idle_memory(card_, capacity, stream_), uploader);
    homes_->finish();
    measure_link(need.scratch);
  }
  queue_.wait();
}

void Stage::measure_link(std::int64_t workspace_bytes) {
  constexpr std::int64_t kEnoughBytes = 128 << 20;
  const std::span<const std::uint8_t> pinned = homes_->pinned_sample();
  const std::int64_t bytes = std::min({std::ssize(pinned), workspace_bytes, kEnoughBytes});
  queue_.wait();
  const auto start = std::chrono::steady_clock::now();
  queue_.copy(stream_, pinned.data(), bytes);
  queue_.wait();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  link_bytes_per_s_ = static_cast<double>(bytes) / taken.count();
}

// A queued step may still write to pinned memory.
Stage::~Stage() {
  static_cast<void>(cudaStreamSynchronize(queue_.stream()));
}

void Stage::set_policy(const KernelPolicy& policy) {
  policy_ = policy;
  queue_.set_tier(policy.tier);
  side_queue_.set_tier(std::min(policy.tier, Tier::sm80));
}

void Stage::begin_sampling(int slot, const SamplingRule& rule, std::span<const TokenUse> uses,
                           std::span<const TokenBias> biases) {
  queue_.select();
  const Sampler& sampler = model_->head()->sampler();
  SlotRule own{rule, static_cast<int>(biases.size()), {}};
  std::ranges::copy(biases, own.biases);
  queue_.copy(sampler.rules + slot, &own, offsetof(SlotRule, biases) + biases.size_bytes());
  if (!uses.empty()) {
    queue_.copy(sampler.uses + slot * uses.size(), uses.data(), uses.size_bytes());
  }
}

MoePath Stage::submit(Step step, int ticket, const StepOutputs& outputs, Stage* before) {
  if (before != nullptr) {
    // The stream crosses with its norm, which would round differently if it were computed again.
    before->follow(*this);
    before->queue_.copy(stream_, before->stream_, before->outcome_->pass.stream_bytes());
    follow(*before);
  }
  queue_.select();
  const Ticket& own = tickets_[ticket];
  for (const StepSequence& sequence : step) {
    upload_pages(sequence, own);
  }
  const StepLists lists =
      lister_->write(step, pages_written_, own.host_lists.get(), own.device_lists.get());
  queue_.copy_ahead(own.device_lists.get(), own.host_lists.get(), lists.bytes);
  const PassSetting setting{{&queue_, &side_queue_},
                            {card_, policy_.tier},
                            policy_,
                            lists,
                            workspace_,
                            before != nullptr && before->outcome_->pass.is_factor_pending(),
                            last_sampled_};
  // Prefill's kernels outlast their launches, and logits are read back as they are made.
  const bool repeats = lists.shape.long_sequences == 0 && lists.shape.logit_rows == 0 &&
                       lists.shape.scored_rows == 0;
  outcome_.emplace(repeats ? replay(ticket, setting, outputs) : run(setting, outputs));
  check(cudaEventRecord(own.ended.get(), queue_.stream()), "queueing a step");
  return outcome_->pass.moe_path();
}

void Stage::sample_masked(int ticket) {
  queue_.select();
  model_->head()->sample(outcome_->pass, outcome_->sampling);
  check(cudaEventRecord(tickets_[ticket].ended.get(), queue_.stream()), "queueing a step");
}

std::vector<std::vector<TokenId>> Stage::propose(std::span<const Proposal> proposals,
                                                 std::span<const SamplingRule> rules,
                                                 std::vector<float>* logits) {
  queue_.select();
  for (const Proposal& proposal : proposals) {
    upload_pages({proposal.slot, proposal.position, {}, proposal.pages}, tickets_.front());
  }
  const PassSetting setting{
      {&queue_, &side_queue_}, {card_, policy_.tier}, policy_, {}, workspace_};
  return drafts_.value().propose(setting, proposals, rules, logits);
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
  ExpertTraffic traffic{};
  check(cudaMemcpy(&traffic, model_->tables().traffic, sizeof traffic, cudaMemcpyDeviceToHost),
        "reading the count of experts");
  report.distinct_experts += static_cast<std::int64_t>(traffic.distinct);
  report.needed_experts += static_cast<std::int64_t>(traffic.needed);
  report.missed_experts += static_cast<std::int64_t>(traffic.missed);
  report.link_bytes_per_s = std::max(report.link_bytes_per_s, link_bytes_per_s_);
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
  pages_written_ = std::max(pages_written_, std::ranges::max(changed) + 1);
  std::ranges::copy(changed, staged);
  queue_.copy(model_->tables().pages + row + same, staged, changed.size_bytes());
}

void Stage::copy_slot(int from, int to) {
  lister_->copy_slot(from, to);
  slots_->copy(from, to);
}

void Stage::copy_page(int from, int to) {
  pages_written_ = to < pool_pages_ ? std::max(pages_written_, to + 1) : pages_written_;
  pages_->copy(from, to);
}

Stage::Outcome Stage::run(const PassSetting& setting, const StepOutputs& outputs) {
  Outcome outcome{model_->run(setting)};
  if (!model_->head()) {
    return outcome;
  }
  const Head& head = *model_->head();
  const std::int64_t vocab_size = head.sampler().vocab_size;
  const auto read_logits = [&](int first, int count, const float* logits) {
    check(cudaMemcpy2DAsync(outputs.logits + first * vocab_size, sizeof(float) * vocab_size, logits,
                            sizeof(float) * head.sampler().stride, sizeof(float) * vocab_size,
                            count, cudaMemcpyDeviceToHost, queue_.stream()),
          "reading logits");
  };
  outcome.sampling = head.compute_logits(outcome.pass, outputs, read_logits);
  outcome.sampling.sampler.last_sampled = last_sampled_;
  if (!setting.step.shape.has_masks) {
    head.sample(outcome.pass, outcome.sampling);
  }
  return outcome;
}

Stage::Outcome Stage::replay(int ticket, const PassSetting& setting, const StepOutputs& outputs) {
  if (recordings_.size() > kMaxGraphs) {
    recordings_.clear();
  }
  Recording& recording = recordings_[{ticket, policy_, setting.step.shape, outputs.phases}];
  // Recording takes longer than several steps, and many shapes come only once.
  if (!recording.outcome) {
    return recording.outcome.emplace(run(setting, outputs));
  }
  if (!recording.graph) {
    recording.graph = queue_.record([&] { run(setting, outputs); });
  }
  check(cudaGraphLaunch(recording.graph.get(), queue_.stream()), "launching a graph");
  return *recording.outcome;
}

}  // namespace moerun::gpu
