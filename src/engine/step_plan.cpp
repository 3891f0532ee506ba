#include "engine/step_plan.h"

#include <algorithm>

namespace moerun {
namespace {

// Bounds the memory of a step's logits, and the host's time on them: 110 rows of Qwen3's.
constexpr int kLogitsInStep = 16 << 20;

// While others decode, a step scores this part of as many rows.
constexpr int kScoringSlowdown = 8;

// Deals out what is left of a step to prompts.
class Dealer {
 public:
  Dealer(int tokens, int logit_rows) : tokens_(tokens), logit_rows_(logit_rows) {}

  // Raises a share toward `wanted` tokens.
  void raise(Share& share, int wanted) {
    int more = std::min(wanted - share.tokens, tokens_);
    if (share.job->wants_logits()) {
      more = std::min(more, logit_rows_);
      logit_rows_ -= more;
    }
    tokens_ -= more;
    share.tokens += more;
  }

 private:
  int tokens_;
  int logit_rows_;
};

}  // namespace

StepLimits step_limits(DeviceKind device, const Capacity& capacity, int vocab_size) {
  // A CPU's step takes about as long as it has tokens. A GPU needs hundreds of them before reading
  // the experts stops being most of the step.
  return {.tokens = capacity.step_tokens,
          .prompt_tokens = is_gpu(device) ? 1024 : 64,
          .logit_rows = std::max(kLogitsInStep / vocab_size, kScoringSlowdown)};
}

std::vector<Share> plan_step(std::span<const Share> offers, const StepLimits& limits) {
  std::vector<Share> shares;
  shares.reserve(offers.size());
  std::vector<std::pair<int, std::size_t>> prompts;  // The tokens offered, and the share's index.
  int decoded = 0;
  for (const Share& offer : offers) {
    if (offer.job->decodes()) {
      decoded += offer.tokens;
      shares.push_back(offer);
    } else {
      prompts.emplace_back(offer.tokens, shares.size());
      shares.push_back({offer.job, 0});
    }
  }
  if (!prompts.empty()) {
    const bool alone = prompts.size() == offers.size();
    const int room =
        alone ? limits.tokens : std::min(limits.tokens - decoded, limits.prompt_tokens);
    Dealer dealer(room, alone ? limits.logit_rows : limits.logit_rows / kScoringSlowdown);
    const auto [oldest_offer, oldest] = prompts.front();
    dealer.raise(shares[oldest], std::min(oldest_offer, ceil_div(room, 4)));
    std::ranges::sort(prompts);
    for (const auto& [offered, index] : prompts) {
      dealer.raise(shares[index], offered);
    }
  }
  std::erase_if(shares, [](const Share& share) { return share.tokens == 0; });
  return shares;
}

}  // namespace moerun
