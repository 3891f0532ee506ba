// The draft head, between steps that keep some drafts and take the others back.
#include <array>
#include <deque>

#include "backend/proposer.h"
#include "checkpoint/config.h"
#include "conformance/harness.h"
#include "model/load.h"

namespace moerun::conformance {
namespace {

const std::filesystem::path kCase = "tests/oracle/cases/qwen3_5_moe-hf";
constexpr int kSequences = 3;
constexpr int kSequencePages = 4;
constexpr Capacity kCapacity{.context = kSequencePages * kPageTokens,
                             .slots = kSequences + 1,
                             .pages = (kSequences + 1) * kSequencePages,
                             .step_tokens = 200};
constexpr TokenId kDrawn = 17;

// Every token gets every expert, so rounding changes no route.
ModelDescription model_with_head(bool is_recurrent) {
  ModelDescription model = load_synthetic(kCase / "config.json", 0, kQ8, 0, WithDraftHead::if_any);
  DraftHead& head = model.draft_head.value();
  for (Block* block : {&model.blocks.at(1), &model.blocks.at(3), &head.blocks.at(1)}) {
    auto& routed = std::get<RoutedExperts>(block->branches.front().operation);
    routed.top_k = routed.count();
  }
  if (!is_recurrent) {
    model.blocks.at(0) = model.blocks.at(2);
    head.blanks_first_token = true;
  }
  return model;
}

// Some sequences, for which a bias makes every device draw the same token.
class Script {
 public:
  Script(Backend& backend, int vocab_size) : backend_(backend), vocab_size_(vocab_size) {
    const TokenBias bias{kDrawn, 1e4F};
    for (int slot = 0; slot < kCapacity.slots; ++slot) {
      backend.begin_sampling(slot, {.temperature = 1, .top_k = 20 * slot}, {}, {&bias, 1});
    }
  }

  // The head's logits, all through.
  std::vector<float> run() {
    feed({1, 50, 130}, std::nullopt);
    for (int round = 0; round <= kMaxDrafts; ++round) {
      propose(round);
      feed({1 + kMaxDrafts, 1 + kMaxDrafts, 1 + kMaxDrafts}, round);
      if (round == 3) {
        move_last_sequence();
      } else if (round % 2 == 0) {
        feed({1, 1, 1}, std::nullopt);
      }
    }
    return logits_;
  }

 private:
  [[nodiscard]] std::span<const int> pages_of(int sequence, int positions) const {
    return std::span(pages_).subspan(slots_.at(sequence) * kSequencePages,
                                     ceil_div(positions, kPageTokens));
  }

  void feed(const std::array<int, kSequences>& rows, std::optional<int> kept) {
    std::vector<StepSequence> step;
    std::deque<std::vector<TokenId>> fed;
    for (int sequence = 0; sequence < kSequences; ++sequence) {
      int& position = positions_.at(sequence);
      const int count = rows.at(sequence);
      fed.push_back(position > 0 && count == 1 ? std::vector{kLastSampled}
                                               : random_tokens(count, vocab_size_, position));
      step.push_back({slots_.at(sequence), position, fed.back(),
                      pages_of(sequence, position + count), StepOutput::sample,
                      kept ? count - 1 : 0, kept});
      position += kept ? 1 + *kept : count;
    }
    run_step(backend_, step);
  }

  void propose(int round) {
    std::vector<Proposal> proposals;
    std::vector<std::vector<TokenId>> expected;
    for (int sequence = 0; sequence < kSequences; ++sequence) {
      const int position = positions_.at(sequence);
      const int drafts = 1 + (round + 3 * sequence) % kMaxDrafts;
      proposals.push_back({slots_.at(sequence), position, position, drafts,
                           pages_of(sequence, position + drafts + 1)});
      expected.emplace_back(drafts, kDrawn);
    }
    EXPECT_EQ(dynamic_cast<Proposer&>(backend_).propose(proposals, &logits_), expected);
  }

  void move_last_sequence() {
    const int from = std::exchange(slots_.back(), kSequences);
    backend_.copy_slot(from, kSequences);
    for (int page = 0; page < kSequencePages; ++page) {
      backend_.copy_page(from * kSequencePages + page, kSequences * kSequencePages + page);
    }
  }

  Backend& backend_;
  int vocab_size_;
  std::vector<int> pages_ = first_numbers(kCapacity.pages);
  std::array<int, kSequences> slots_{0, 1, 2};
  std::array<int, kSequences> positions_{};
  std::vector<float> logits_;
};

const std::vector<float>& expected_logits(bool is_recurrent) {
  static std::array<std::vector<float>, 2> known;
  std::vector<float>& logits = known.at(is_recurrent ? 1 : 0);
  if (logits.empty()) {
    const ModelDescription model = model_with_head(is_recurrent);
    const auto backend = make_backend(find_device("reference"), model, kCapacity, {});
    logits = Script(*backend, model.vocab_size).run();
  }
  return logits;
}

TEST_P(Conformance, TheDraftHeadFollowsWhatWasKept) {
  const Config limits = Config(kCase / "limits.json").section("short");
  const double limit = limits.section(on_gpu() ? "gpu" : "cpu").positive("worst");
  for (const bool is_recurrent : {true, false}) {
    const ModelDescription model = model_with_head(is_recurrent);
    EXPECT_TRUE(rows_agree(Script(*load(model, kCapacity), model.vocab_size).run(),
                           expected_logits(is_recurrent), model.vocab_size, limit))
        << (is_recurrent ? "recurrent" : "attention alone");
  }
}

TEST_P(Conformance, TheDraftHeadGivesTheSameBitsWithStagesAndExpertsOnTheHost) {
  if (!on_gpu()) {
    GTEST_SKIP() << "only GPUs have stages";
  }
  const ModelDescription model = model_with_head(/*is_recurrent=*/true);
  const std::vector<float> resident = Script(*load(model, kCapacity), model.vocab_size).run();
  using Stages = std::vector<StagePlan>;
  for (const Stages& stages :
       {Stages{{{0, 4}, 1}}, {{{0, 2}}, {{2, 4}}}, {{{0, 3}}, {{3, 4}}}, {{{0, 2}}, {{2, 4}, 0}}}) {
    Capacity capacity = kCapacity;
    capacity.stages = stages;
    EXPECT_TRUE(rows_agree(Script(*load(model, capacity), model.vocab_size).run(), resident,
                           model.vocab_size, 0));
  }
}

}  // namespace
}  // namespace moerun::conformance
