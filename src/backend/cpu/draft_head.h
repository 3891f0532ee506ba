#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/cpu/operation.h"

namespace moerun::cpu {

class PackedDraftHead {
 public:
  PackedDraftHead(const DraftHead& source, const Loading& loading);
  static OperationNeed need(const DraftHead& source, const Capacity& capacity);

  [[nodiscard]] const Norm& norm() const { return norm_; }

  // Keeps the pass's stream, through that last norm, for the positions after its own.
  void keep_hidden(const Pass& pass, const Norm& last) const;

  // For both, the stream starts as the embeddings.
  void fill_cache(const Pass& pass);
  void run(const Pass& pass);

  void copy_page(int from, int to);

 private:
  [[nodiscard]] std::uint16_t* hidden_at(const CacheView& view, int position) const;
  void join(const Pass& pass) const;

  Norm embedding_norm_;
  Norm hidden_norm_;
  Norm norm_;
  PackedLinear join_;
  bool blanks_first_token_;
  std::int64_t hidden_size_;
  std::uint16_t* hidden_;  // [pages, kPageTokens, hidden_size] in bf16, after hidden_norm.
  std::vector<std::unique_ptr<PackedOperation>> operations_;
};

}  // namespace moerun::cpu
