#include "conformance/schedule.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>

#include "model/facts.h"

namespace moerun::conformance {
namespace {

std::map<int, int> lengths_of(const Schedule& schedule) {
  std::map<int, int> lengths;
  for (const std::vector<Piece>& pieces : schedule) {
    for (const Piece& piece : pieces) {
      lengths[piece.sequence] += piece.tokens;
    }
  }
  return lengths;
}

void append(std::vector<float>& logits, std::span<const float> more) {
  logits.insert(logits.end(), more.begin(), more.end());
}

void check_on(Backend& backend, const Subject& subject, const Schedule& schedule, Unseen unseen) {
  for (const auto& [index, sequence] : run_schedule(backend, subject.model, schedule, unseen)) {
    const std::string name = subject.label + ", sequence " + std::to_string(index) + " of " +
                             std::to_string(sequence.tokens.size()) + " tokens";
    const auto& expected = reference_logits(name, subject.model, sequence.tokens, unseen);
    EXPECT_TRUE(rows_agree(sequence.logits, expected, subject.model.vocab_size, subject.limit))
        << name;
  }
}

}  // namespace

Schedule then_one_by_one(Schedule schedule, int count) {
  schedule.insert(schedule.end(), count, {{0, 1}});
  return schedule;
}

Schedule alone() {
  return then_one_by_one({{{0, 70}}, {{0, 51}}, {{0, 3}}}, 8);
}

Schedule mixed() {
  return {
      {{0, 1}, {1, 65}, {2, 2}},
      {{2, 1}, {0, 1}, {1, 1}},
      {{3, 33}, {1, 1}, {0, 64}, {2, 1}},
      {{1, 2}, {3, 3}},
      {{1 + kSlots, 9}, {0, 1}, {3, 1}, {2, 129}},
      {{0, 1}, {1 + kSlots, 1}, {2, 1}, {3, 1}, {4, 1}, {5, 1}, {6, 1}, {7, 1}, {8, 1}, {9, 1}},
      {{2 + kSlots, 1}, {1 + kSlots, 1}},
      {{2 + kSlots, 1}},
  };
}

Schedule with_drafts() {
  Schedule schedule{{{0, 1, 2}, {1, 40}}};
  for (int kept = 0; kept <= kMaxDrafts; ++kept) {
    const Piece drafted{0, 1 + kept, kMaxDrafts - kept};
    for (const int next : {1, 8, 9}) {
      schedule.push_back({drafted});
      schedule.push_back({{1, 2, 1}, {0, next}});
    }
    schedule.push_back({drafted, {1, 1}});
  }
  schedule.push_back({{kSlots, 1}, {1, 1}});
  schedule.push_back({{kSlots, 1}});
  return schedule;
}

Capacity capacity_for(const Schedule& schedule) {
  Capacity capacity;
  std::map<int, int> positions;
  for (const std::vector<Piece>& pieces : schedule) {
    int step_tokens = 0;
    for (const Piece& piece : pieces) {
      step_tokens += piece.rows();
      capacity.context = std::max(capacity.context, positions[piece.sequence] + piece.rows());
      capacity.slots = std::max(capacity.slots, piece.sequence % kSlots + 1);
      positions[piece.sequence] += piece.tokens;
    }
    capacity.step_tokens = std::max(capacity.step_tokens, step_tokens);
  }
  capacity.pages = capacity.slots * ceil_div(capacity.context, kPageTokens);
  return capacity;
}

std::map<int, Sequence> run_schedule(Backend& backend, const ModelDescription& model,
                                     const Schedule& schedule, Unseen unseen) {
  std::map<int, Sequence> sequences;
  for (const auto& [index, length] : lengths_of(schedule)) {
    sequences[index].tokens = random_tokens(length, kScheduleVocab - 1, index);
  }
  const Capacity capacity = capacity_for(schedule);
  std::vector<int> pages = first_numbers(capacity.pages);
  std::ranges::sort(pages, {}, [](int page) { return random_bits(28, page); });
  const int slot_pages = capacity.pages / capacity.slots;
  std::map<int, int> positions;
  for (const std::vector<Piece>& pieces : schedule) {
    std::vector<StepSequence> step;
    std::deque<std::vector<TokenId>> fed;
    std::size_t logits = 0;
    for (const Piece& piece : pieces) {
      int& position = positions[piece.sequence];
      const int slot = piece.sequence % kSlots;
      const int pages_used = ceil_div(position + piece.rows(), kPageTokens);
      const auto own = sequences[piece.sequence].tokens.begin() + position;
      fed.push_back(random_tokens(piece.rows(), kScheduleVocab - 1, 1000 + position));
      std::copy_n(own, piece.tokens, fed.back().begin());
      step.push_back({slot, position, fed.back(),
                      std::span(pages).subspan(slot * slot_pages, pages_used),
                      unseen.output_at(position), piece.wrong_drafts ? piece.rows() - 1 : 0});
      logits += step.back().output == StepOutput::logits ? piece.rows() * model.vocab_size : 0;
      position += piece.tokens;
    }
    const StepResult result = run_step(backend, step);
    if (result.logits.size() != logits) {
      ADD_FAILURE() << "a step gave " << result.logits.size() << " logits, not " << logits;
      break;
    }
    std::span<const float> rest = result.logits;
    for (std::size_t index = 0; index < pieces.size(); ++index) {
      if (step[index].output == StepOutput::logits) {
        const Piece& piece = pieces[index];
        append(sequences[piece.sequence].logits, rest.first(piece.tokens * model.vocab_size));
        rest = rest.subspan(piece.rows() * model.vocab_size);
      }
    }
  }
  return sequences;
}

void check_schedule(const Conformance& target, const Subject& subject, const Schedule& schedule,
                    Unseen unseen) {
  Capacity capacity = capacity_for(schedule);
  capacity.cache_type = subject.cache_type;
  check_on(*target.load(subject.model, capacity), subject, schedule, unseen);
}

void check_after_nans(const Conformance& target, Subject subject, const Schedule& schedule) {
  ModelDescription& model = subject.model;
  std::vector<float> embedding = random_values(model.vocab_size * model.hidden_size, 1, 1);
  embedding.back() = std::numeric_limits<float>::quiet_NaN();
  model.embedding = embedding_table(embedding, model.hidden_size);
  Capacity capacity = capacity_for(schedule);
  const int slot_pages = capacity.pages / capacity.slots;
  capacity.cache_type = subject.cache_type;
  capacity.context = slot_pages * kPageTokens;
  capacity.step_tokens = std::max(capacity.step_tokens, capacity.context);
  const auto backend = target.load(model, capacity);
  const std::vector<TokenId> poison(capacity.context, model.vocab_size - 1);
  const std::vector<int> pages = first_numbers(capacity.pages);
  for (int slot = 0; slot < capacity.slots; ++slot) {
    const StepSequence sequence{slot, 0, poison,
                                std::span(pages).subspan(slot * slot_pages, slot_pages),
                                StepOutput::logits};
    ASSERT_TRUE(std::isnan(run_step(*backend, {&sequence, 1}).logits.back()));
  }
  check_on(*backend, subject, schedule, {});
}

std::vector<float> logits_of(Backend& backend, const ModelDescription& model,
                             const Schedule& schedule) {
  std::vector<float> all;
  for (const auto& [index, sequence] : run_schedule(backend, model, schedule)) {
    append(all, sequence.logits);
  }
  return all;
}

void check_repeats(const Conformance& target, const ModelDescription& model,
                   const Schedule& schedule) {
  const auto logits_on = [&](Backend& backend) { return logits_of(backend, model, schedule); };
  const Capacity capacity = capacity_for(schedule);
  const auto backend = target.load(model, capacity, 1);
  const std::vector<float> first = logits_on(*backend);
  EXPECT_TRUE(rows_agree(logits_on(*backend), first, model.vocab_size, 0));
  EXPECT_TRUE(rows_agree(logits_on(*target.load(model, capacity, 3)), first, model.vocab_size, 0));
}

void check_rewinds(const Conformance& target, const Subject& subject) {
  const ModelDescription& model = subject.model;
  constexpr int kTokens = 80;
  const std::vector<TokenId> tokens = random_tokens(kTokens, kScheduleVocab, 1);
  const Capacity capacity = capacity_for(kTokens + kMaxRewind);
  const std::vector<int> pages = first_numbers(capacity.pages);
  const auto backend = target.load(model, capacity);
  std::vector<float> logits;
  for (int position = 0, step = 0; position < kTokens; ++step) {
    const int kept = std::min(step == 0 ? 30 : 1 + step % 3, kTokens - position);
    std::vector<TokenId> fed =
        random_tokens(kept + kMaxRewind - step % 2 * 4, kScheduleVocab, ~step);
    std::copy_n(&tokens[position], kept, fed.begin());
    const StepSequence sequence{0, position, fed, pages, StepOutput::logits};
    const StepResult result = run_step(*backend, {&sequence, 1});
    append(logits, std::span(result.logits).first(kept * model.vocab_size));
    position += kept;
  }
  EXPECT_TRUE(rows_agree(logits, reference_logits(subject.label + ", rewound", model, tokens),
                         model.vocab_size, subject.limit));
}

void check_snapshots(const Conformance& target, const ModelDescription& model) {
  constexpr int kStep = 51;
  constexpr int kFork = 2 * kStep;
  constexpr int kDetourEnd = 7 * kStep;  // Far enough to overwrite a whole ring.
  constexpr int kSpare = 2;
  const Capacity kCapacity{.context = 512, .slots = 3, .pages = 24, .step_tokens = kStep};
  ASSERT_TRUE(layer_cache(64, kCapacity).ring_pages == 3);
  const std::vector<TokenId> tokens = random_tokens(kCapacity.context, kScheduleVocab, 1);
  const std::vector<TokenId> detour = random_tokens(kCapacity.context, kScheduleVocab, 2);
  const std::vector<int> pages = first_numbers(kCapacity.pages);
  const auto backend = target.load(model, kCapacity);

  const auto submit = [&](int slot, std::span<const TokenId> source, int position, int count) {
    const StepSequence sequence{slot, position, source.subspan(position, count),
                                std::span(pages).first(ceil_div(position + count, kPageTokens)),
                                StepOutput::logits};
    backend->submit({&sequence, 1});
  };
  // Leaves the last step queued.
  const auto feed = [&](std::span<const TokenId> source, int first, int end) {
    submit(0, source, first, kStep);
    for (int position = first + kStep; position < end; position += kStep) {
      backend->collect();
      submit(0, source, position, kStep);
    }
  };
  // Follows a queued step.
  const auto go_on = [&](int slot) {
    int position = kFork;
    std::vector<float> logits;
    for (const int count : {1, 40, 1, 2}) {
      submit(slot, tokens, position, count);
      if (position == kFork) {
        backend->collect();
      }
      append(logits, backend->collect().logits);
      position += count;
    }
    return logits;
  };

  feed(tokens, 0, kFork);
  const std::vector<float> straight = go_on(0);
  feed(tokens, 0, kFork);
  backend->copy_slot(0, kSpare);
  EXPECT_TRUE(rows_agree(go_on(0), straight, model.vocab_size, 0)) << "after the snapshot";
  for (const int slot : {0, 1}) {
    backend->copy_slot(kSpare, 0);
    feed(detour, kFork, kDetourEnd);
    backend->copy_slot(kSpare, slot);
    EXPECT_TRUE(rows_agree(go_on(slot), straight, model.vocab_size, 0)) << "restored to " << slot;
  }
}

}  // namespace moerun::conformance
