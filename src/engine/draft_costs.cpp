#include "engine/draft_costs.h"

#include <algorithm>
#include <cmath>

#include "backend/cache_codes.h"
#include "engine/placement.h"
#include "model/facts.h"

namespace moerun {
namespace {

// Beside the bytes that a step reads. A GPU's are fitted to the steps of `bench --draft ngram
// --accept P --streams S` on an H200: Qwen3.5-35B-A3B at up to 21 rows, Qwen3.5-27B and
// gpt-oss-20b. A host's are Granite's, on one core and on two.
struct DeviceCosts {
  double bytes;  // The share of a step's time that grows with them.
  double row;
  double least_row;
  double several_rows;
  double wait;
  double attention;  // The bytes whose reading takes as long as one of its multiply-adds.
};
constexpr DeviceCosts kGpuCosts{0.58, 0.022, 0, 0.15, 0.06, 0.06};
constexpr DeviceCosts kHostCosts{0.75, 0.16, 0.35, 0.05, 0, 0.7};

// An expert that is not on the card counts so many times its bytes: the link is some 30 times
// slower than the card's memory, and the cache spares most of the fetches.
constexpr double kHostExpertWeight = 10;

}  // namespace

double DraftCosts::of_step(int rows, std::int64_t positions, std::int64_t seen) const {
  const double distinct =
      expert_overlap > 0 ? (1 - std::pow(1 - expert_overlap, rows)) / expert_overlap : rows;
  const double further =
      std::max(experts * (distinct - 1) + row * (rows - 1), least_row * (rows - 1));
  return 1 + further + (rows > 1 ? several_rows : 0) + position * static_cast<double>(positions) +
         row_position * static_cast<double>(seen);
}

DraftCosts draft_costs(DeviceKind device, const Capacity& capacity, const ModelDescription& model) {
  double expert_bytes = 0;
  double overlap = 0;
  double position_bytes = 0;
  double position_products = 0;
  for (const Operation* operation : model.operations()) {
    if (const auto* routed = std::get_if<RoutedExperts>(operation)) {
      expert_bytes += static_cast<double>(routed->top_k * one_expert_bytes(routed->experts));
      overlap = static_cast<double>(routed->top_k) / routed->count();
    } else if (const auto* block = std::get_if<Attention>(operation);
               block != nullptr && block->reach() == 0 && !block->indexer) {
      position_bytes +=
          2 * block->kv_heads * cached_head_bytes(block->head_size, capacity.cache_type);
      position_products += 2 * block->heads * block->head_size;
    }
  }
  const DeviceCosts own = is_gpu(device) ? kGpuCosts : kHostCosts;
  const double fetches = kHostExpertWeight * (1 - share_on_cards(model, capacity)) * expert_bytes;
  const double all = static_cast<double>(weight_bytes_per_token(model)) / own.bytes + fetches;
  return {.experts = (expert_bytes + fetches) / all,
          .expert_overlap = overlap,
          .row = own.row,
          .least_row = own.least_row,
          .several_rows = own.several_rows,
          .position = position_bytes / all,
          .row_position = own.attention * position_products / all,
          .head_pass = static_cast<double>(weight_bytes_per_draft(model)) / all,
          .wait = own.wait};
}

}  // namespace moerun
