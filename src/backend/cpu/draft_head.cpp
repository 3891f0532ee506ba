#include "backend/cpu/draft_head.h"

#include <algorithm>

namespace moerun::cpu {
namespace {

std::int64_t hidden_values(const DraftHead& source, const Capacity& capacity) {
  return std::int64_t{capacity.pages} * kPageTokens * source.join.weight->rows();
}

}  // namespace

PackedDraftHead::PackedDraftHead(const DraftHead& source, const Loading& loading)
    : embedding_norm_(source.embedding_norm),
      hidden_norm_(source.hidden_norm),
      norm_(source.norm),
      join_(source.join, loading.arena, loading.pool),
      blanks_first_token_(source.blanks_first_token),
      hidden_size_(source.join.weight->rows()),
      hidden_(loading.arena.allocate<std::uint16_t>(hidden_values(source, loading.capacity))) {
  for (const Block& block : source.blocks) {
    const Branch& branch = block.branches.front();
    operations_.push_back(std::visit(
        [&](const auto& own) { return pack(branch.norm, own, loading); }, branch.operation));
  }
}

OperationNeed PackedDraftHead::need(const DraftHead& source, const Capacity& capacity) {
  OperationNeed all{{std::int64_t{capacity.step_tokens} * source.join.weight->columns()},
                    hidden_values(source, capacity) * bytes_of(FloatType::bf16)};
  for (const Block& block : source.blocks) {
    const OperationNeed need = std::visit([&](const auto& own) { return need_of(own, capacity); },
                                          block.branches.front().operation);
    all.scratch.cover(need.scratch);
    all.cache_bytes += need.cache_bytes;
  }
  return all;
}

void PackedDraftHead::keep_hidden(const Pass& pass, const Norm& last) const {
  pass.machine.for_ranges(pass.residual.rows, [&](std::int64_t first, std::int64_t end) {
    std::vector<float> hidden(hidden_size_);
    for (std::int64_t row = first; row < end; ++row) {
      const TokenPlace& place = pass.places[row];
      normalize(last, pass.residual.row(row), hidden.data());
      normalize(hidden_norm_, hidden.data(), hidden.data());
      std::ranges::transform(hidden, hidden_at(place.view, place.position), to_bf16);
    }
  });
}

void PackedDraftHead::fill_cache(const Pass& pass) {
  join(pass);
  operations_.front()->fill_cache(pass);
}

void PackedDraftHead::run(const Pass& pass) {
  join(pass);
  for (const auto& operation : operations_) {
    operation->run(pass);
  }
}

void PackedDraftHead::copy_page(int from, int to) {
  const std::int64_t size = kPageTokens * hidden_size_;
  std::copy_n(hidden_ + from * size, size, hidden_ + to * size);
  operations_.front()->copy_page(from, to);
}

std::uint16_t* PackedDraftHead::hidden_at(const CacheView& view, int position) const {
  const std::int64_t page = view.pages[position / kPageTokens];
  return hidden_ + (page * kPageTokens + position % kPageTokens) * hidden_size_;
}

void PackedDraftHead::join(const Pass& pass) const {
  const Machine& machine = pass.machine;
  const Residual& residual = pass.residual;
  Inputs& inputs = pass.scratch.inner;
  inputs.prepare_for({&join_});
  machine.for_ranges(residual.rows, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t row = first; row < end; ++row) {
      const TokenPlace& place = pass.places[row];
      std::vector<float> joined(2 * hidden_size_);
      if (!blanks_first_token_ || place.position != 1) {
        normalize(embedding_norm_, residual.row(row), joined.data());
      }
      if (place.position > 0) {
        const std::uint16_t* const hidden = hidden_at(place.view, place.position - 1);
        std::transform(hidden, hidden + hidden_size_, &joined[hidden_size_], from_bf16);
      }
      inputs.store(machine.kernels, row, 0, joined);
    }
  });
  project(machine, {{join_, {residual.values, hidden_size_}}}, inputs,
          dense_batches(machine, residual.rows));
}

}  // namespace moerun::cpu
