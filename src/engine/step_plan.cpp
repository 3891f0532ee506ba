#include "engine/step_plan.h"

#include <algorithm>

namespace moerun {
namespace {

// Bounds the memory of a step's logits, and the host's time on them: 110 rows of Qwen3's.
constexpr int kLogitsInStep = 16 << 20;

// While others decode, a step scores this part of as many rows.
constexpr int kScoringSlowdown = 8;

// So few tokens of a prompt delay a step about as much as so many more streams would.
constexpr int kFewTokens = 16;

// Deals out what is left of a step to prompts.
class Dealer {
 public:
  Dealer(int tokens, int logit_rows, bool scores_on_host)
      : tokens_(tokens), logit_rows_(logit_rows), scores_on_host_(scores_on_host) {}

  // Raises a share toward `wanted` tokens.
  void raise(Share& share, int wanted) {
    int more = std::min(wanted - share.tokens, tokens_);
    if (scores_on_host_ ? share.job->wants_scores() : share.job->wants_logits()) {
      more = std::min(more, logit_rows_);
      logit_rows_ -= more;
    }
    tokens_ -= more;
    share.tokens += more;
  }

 private:
  int tokens_;
  int logit_rows_;
  bool scores_on_host_;
};

}  // namespace

StepLimits step_limits(DeviceKind device, const Capacity& capacity, int vocab_size) {
  // A CPU's step takes about as long as it has tokens. A GPU needs hundreds of them before reading
  // the experts stops being most of the step.
  StepLimits limits{.tokens = capacity.step_tokens,
                    .prompt_tokens = is_gpu(device) ? 1024 : 64,
                    .logit_rows = std::max(kLogitsInStep / vocab_size, kScoringSlowdown),
                    .scores_on_host = !is_gpu(device)};
  // Any part of a prompt then takes a pass of the experts over the link, so smaller ones would not
  // shorten the wait. Replies go on between them instead.
  if (capacity.has_experts_on_host()) {
    limits.prompt_tokens = 2048;
    limits.decode_steps = 32;
  }
  return limits;
}

std::vector<Share> StepPlanner::plan(std::span<const Share> offers) {
  const bool alone = std::ranges::none_of(offers, &Job::decodes, &Share::job);
  steps_owed_ = alone ? 0 : steps_owed_;
  std::vector<Share> shares;
  shares.reserve(offers.size());
  std::vector<std::pair<int, std::size_t>> prompts;  // The tokens offered, and the share's index.
  int decoded = 0;
  for (const Share& offer : offers) {
    if (offer.job->decodes()) {
      decoded += offer.tokens;
      shares.push_back(offer);
    } else if (steps_owed_ == 0 || offer.tokens <= kFewTokens) {
      prompts.emplace_back(offer.tokens, shares.size());
      shares.push_back({offer.job, 0});
    }
  }
  if (!prompts.empty()) {
    const int room =
        alone ? limits_.tokens : std::min(limits_.tokens - decoded, limits_.prompt_tokens);
    Dealer dealer(room, alone ? limits_.logit_rows : limits_.logit_rows / kScoringSlowdown,
                  limits_.scores_on_host);
    const auto [oldest_offer, oldest] = prompts.front();
    dealer.raise(shares[oldest], std::min(oldest_offer, ceil_div(room, 4)));
    std::ranges::sort(prompts);
    for (const auto& [offered, index] : prompts) {
      dealer.raise(shares[index], offered);
    }
  }
  std::erase_if(shares, [](const Share& share) { return share.tokens == 0; });
  int tokens = 0;
  for (const Share& share : shares) {
    tokens += share.tokens;
  }
  if (steps_owed_ > 0) {
    steps_owed_ -= decoded > 0 ? 1 : 0;
  } else if (!alone && tokens - decoded > kFewTokens) {
    steps_owed_ = limits_.decode_steps;
  }
  return shares;
}

}  // namespace moerun
