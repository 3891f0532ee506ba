// Sequences fed in pieces. The reference runs each one alone; a target gets it among others, on
// scattered pages.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "conformance/harness.h"

namespace moerun::conformance {

// The least vocabulary of a model that runs a schedule. The last token is never fed.
constexpr int kScheduleVocab = 509;

// The next tokens of one of a test's sequences.
struct Piece {
  int sequence = 0;
  int tokens = 0;
  // If set, all its tokens but the first are drafts, and so many wrong ones follow them.
  std::optional<int> wrong_drafts{};

  [[nodiscard]] int rows() const { return tokens + wrong_drafts.value_or(0); }
};

// Steps. Sequence s has slot s % kSlots and its pages, so a later one finds an earlier one's cache.
using Schedule = std::vector<std::vector<Piece>>;
constexpr int kSlots = 12;

Schedule then_one_by_one(Schedule schedule, int count);

// Prefill, a second part, a few tokens, and decode across the edge of a page.
Schedule alone();

// Prefill and decode in the same steps, and slots that are used again.
Schedule mixed();

// Every count of kept drafts, followed by every kind of step, alone and among others.
Schedule with_drafts();

Capacity capacity_for(const Schedule& schedule);

struct Sequence {
  std::vector<TokenId> tokens;
  std::vector<float> logits;
};

// No piece may cross an end of `unseen`.
std::map<int, Sequence> run_schedule(Backend& backend, const ModelDescription& model,
                                     const Schedule& schedule, Unseen unseen = {});

// A model, and how far a target's logits may be from the reference's.
struct Subject {
  std::string label;
  ModelDescription model;
  double limit = 0;
  CacheType cache_type = CacheType::bf16;
};

void check_schedule(const Conformance& target, const Subject& subject, const Schedule& schedule,
                    Unseen unseen = {});

// The same, after sequences of NaNs have filled every slot and page.
void check_after_nans(const Conformance& target, Subject subject, const Schedule& schedule);

// Those of all its sequences, one after another.
std::vector<float> logits_of(Backend& backend, const ModelDescription& model,
                             const Schedule& schedule);

// The logits are the same bits on a used backend, and on a new one with other threads.
void check_repeats(const Conformance& target, const ModelDescription& model,
                   const Schedule& schedule);

// Each step ends in up to kMaxRewind wrong tokens, and the next starts where they did.
void check_rewinds(const Conformance& target, const Subject& subject);

// A sequence goes on from a snapshot with the same bits as if it had never gone another way. The
// model's windows must be of at most 64 positions, so that they get rings.
void check_snapshots(const Conformance& target, const ModelDescription& model);

}  // namespace moerun::conformance
