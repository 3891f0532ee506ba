#include "backend/gpu/draft_head.h"

#include <algorithm>

#include "backend/gpu/stage_model.h"
#include "backend/proposer.h"
#include "model/facts.h"

namespace moerun::gpu {
namespace {

// A ring serves only where a prefix comes with its slot. Pages would add a fifth to Qwen3.5's.
HiddenCache place_hidden(const ModelDescription& model, const StageTables& stage, Placer& placer) {
  const bool has_states = std::ranges::any_of(model.operations(), [](const Operation* operation) {
    return cache_need(*operation).state_floats > 0;
  });
  const int stride = round_up(model.hidden_size, kTileColumns);
  const int ring_rows = has_states ? kMaxDrafts + 1 : 0;
  return {has_states ? placer.for_each_slot<Bf16>(std::int64_t{ring_rows} * stride)
                     : placer.for_each_page<Bf16>(std::int64_t{kPageTokens} * stride),
          stride, ring_rows, stage.pages, stage.page_stride};
}

}  // namespace

Capacity capacity_for_drafts(const Capacity& capacity) {
  const int rows = std::min(capacity.slots, kMaxProposals);
  return {.context = capacity.context, .slots = capacity.slots, .step_tokens = rows};
}

DeviceDraftHead::DeviceDraftHead(const ModelDescription& model, const PackedMatrix& embedding,
                                 const StageTables& stage, Placer& placer, Arena& cache)
    : embedding_(embedding), embedding_scale_(model.embedding_scale) {
  const DraftHead& source = model.draft_head.value();
  blanks_first_token_ = source.blanks_first_token;
  final_norm_ = placer.norm(model.final_norm);
  embedding_norm_ = placer.norm(source.embedding_norm);
  hidden_norm_ = placer.norm(source.hidden_norm);
  first_norm_ = placer.norm(source.blocks.front().branches.front().norm);
  join_ = placer.matrix(source.join, kTileColumns);
  for (auto block = source.blocks.begin(); block != source.blocks.end(); ++block) {
    const bool is_last = block + 1 == source.blocks.end();
    blocks_.push_back({std::visit([&](const auto& own) { return place(own, placer); },
                                  block->branches.front().operation),
                       placer.norm(is_last ? source.norm : block[1].branches.front().norm)});
  }
  hidden_ = place_hidden(model, stage, placer);
  last_drafts_ = cache.take<TokenId>(placer.capacity.slots);
  const std::vector<Draw> draws(kMaxProposals, {.drafts_after = 1});
  draws_ = placer.copy_of(std::span(draws));
  tables_.hidden_size = model.hidden_size;
  tables_.pages = stage.pages;
  tables_.page_stride = stage.page_stride;
  tables_.start = place_start(placer, cache);
  tables_.attention_kinds = placer.attention_kinds;
  tables_.traffic = cache.take<ExpertTraffic>(1);
}

void DeviceDraftHead::fill_cache(Pass& model_pass) const {
  Pass pass = model_pass.begin_side_pass(tables_, embedding_norm_);
  DraftInputs inputs = embed(pass, pass.last_sampled());
  inputs.stream = model_pass.start().stream;
  pass.launch(KeepHidden{inputs, final_norm_, hidden_norm_}, pass.stream_shape());
  pass.end_branch(pass.product_by(join_, inputs.joined));
  blocks_.front().operation->fill_cache(pass);
  model_pass.end_side_pass(pass);
}

std::int64_t DeviceDraftHead::draft(const PassSetting& setting, const Head& head,
                                    const StepOutputs& outputs,
                                    const Head::ReadLogits& read_logits) const {
  Pass pass(setting, tables_, embedding_norm_);
  const DraftInputs inputs = embed(pass, last_drafts_);
  pass.end_branch(pass.product_by(join_, inputs.joined));
  for (const DeviceBlock& block : blocks_) {
    pass.begin_branch({.after_branch = {}, .after_block = {}, .next = block.next_norm});
    pass.end_branch(block.operation->run(pass));
  }
  Sampling sampling = head.compute_logits(pass, outputs, read_logits);
  read_logits(0, pass.tokens(), sampling.sampler.logits);
  sampling.sampler.draws = draws_;
  head.sample(pass, sampling);
  pass.launch(KeepHidden{inputs, blocks_.back().next_norm, hidden_norm_, sampling.sampler.drawn,
                         last_drafts_},
              pass.stream_shape());
  return pass.scratch_bytes();
}

DraftInputs DeviceDraftHead::embed(Pass& pass, const TokenId* last_tokens) const {
  pass.launch(Embedding{pass.start(), embedding_, embedding_scale_, last_tokens, embedding_norm_},
              pass.stream_shape());
  pass.begin_branch({.after_branch = {}, .after_block = {}, .next = first_norm_});
  const DraftInputs inputs{pass.step().rows, pass.start().stream, hidden_,
                           pass.scratch_rows<Bf16>(join_.columns()), join_.columns()};
  pass.launch(JoinInputs{inputs, blanks_first_token_}, pass.stream_shape());
  return inputs;
}

}  // namespace moerun::gpu
