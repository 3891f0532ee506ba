#pragma once

#include <memory>
#include <vector>

#include "backend/gpu/blocks/operation.h"
#include "backend/gpu/head.h"
#include "backend/gpu/kernels/stream/draft_inputs.h"

namespace moerun::gpu {

// What the steps of drafts are at most: a row for each sequence.
Capacity capacity_for_drafts(const Capacity& capacity);

// The draft head, which is whole on the last stage's card. Its blocks have tables of their own.
class DeviceDraftHead {
 public:
  // `placer` has placed nothing else, and `stage` has the page tables.
  DeviceDraftHead(const ModelDescription& model, const PackedMatrix& embedding,
                  const StageTables& stage, Placer& placer, Arena& cache);
  DeviceDraftHead(const DeviceDraftHead&) = delete;
  DeviceDraftHead& operator=(const DeviceDraftHead&) = delete;

  [[nodiscard]] const StageTables& tables() const { return tables_; }

  // After the model's blocks, and before its sampler replaces `last_sampled`.
  void fill_cache(Pass& model_pass) const;

  // Draws a draft for each row of the setting, where kLastSampled is the slot's last draft. Returns
  // the most scratch that it took. `read_logits` gets the logits of all the rows.
  std::int64_t draft(const PassSetting& setting, const Head& head, const StepOutputs& outputs,
                     const Head::ReadLogits& read_logits) const;

 private:
  struct DeviceBlock {
    std::unique_ptr<DeviceOperation> operation;
    DeviceNorm next_norm;
  };

  // Starts the branch that multiplies what this returns.
  DraftInputs embed(Pass& pass, const TokenId* last_tokens) const;

  StageTables tables_;
  PackedMatrix embedding_;
  float embedding_scale_;
  bool blanks_first_token_;
  DeviceNorm final_norm_;  // The model's.
  DeviceNorm embedding_norm_;
  DeviceNorm hidden_norm_;
  DeviceNorm first_norm_;
  PackedMatrix join_;
  std::vector<DeviceBlock> blocks_;
  HiddenCache hidden_;
  TokenId* last_drafts_ = nullptr;  // [slots]
  const Draw* draws_ = nullptr;     // For the sampler, which leaves such rows to be judged.
};

}  // namespace moerun::gpu
