#include "engine/teacher_forcing.h"

#include <algorithm>
#include <utility>

#include "backend/proposer.h"
#include "engine/cache_pool.h"

namespace moerun {
namespace {

struct Running {
  int index = 0;
  Sequence sequence;
};

bool has_room(const CachePool& pool, int positions) {
  return pool.free_slots() > 0 && pool.free_pages() >= pages_for(positions);
}

Sequence acquire(CachePool& pool, int positions) {
  Sequence sequence{.slot = pool.take_slot(), .pages = std::vector<int>(pages_for(positions))};
  std::ranges::generate(sequence.pages, [&] { return pool.take_page(); });
  return sequence;
}

// The tokens from `position` to the next edge of the schedule.
int next_share(const ForcingSchedule& schedule, int position, int length) {
  const int share = position < schedule.prefill
                        ? schedule.prefill - position
                        : schedule.width - (position - schedule.prefill) % schedule.width;
  return std::min(share, length - position);
}

std::vector<float> draft_logits(Backend& backend, const Sequence& sequence, TokenId token) {
  const Proposal proposal{sequence.slot, sequence.position, token, kForcedDrafts, sequence.pages};
  std::vector<float> logits;
  dynamic_cast<Proposer&>(backend).propose({&proposal, 1}, &logits);
  return logits;
}

// `owners` has the index of each of the step's sequences.
bool hand_over(Step step, std::span<const int> owners, std::span<const float> logits,
               int vocab_size, const LogitsReader& read) {
  for (std::size_t part = 0; part < step.size(); ++part) {
    for (int row = 0; row < std::ssize(step[part].tokens); ++row) {
      if (!read(owners[part], step[part].position + row, logits.first(vocab_size))) {
        return false;
      }
      logits = logits.subspan(vocab_size);
    }
  }
  return true;
}

}  // namespace

Demand forcing_demand(Sequences sequences, const ForcingSchedule& schedule) {
  Demand demand;
  for (const std::vector<TokenId>& tokens : sequences) {
    demand.positions.push_back(std::ssize(tokens));
  }
  // At worst, the longest sequences run together.
  std::ranges::sort(demand.positions, std::greater());
  demand.positions.resize(std::min<std::size_t>(sequences.size(), schedule.batch));
  demand.step_tokens = 0;
  for (const std::int64_t length : demand.positions) {
    demand.step_tokens +=
        std::min<std::int64_t>(length, std::max(schedule.prefill, schedule.width));
  }
  return demand;
}

void force_tokens(Backend& backend, const Capacity& capacity, int vocab_size, Sequences sequences,
                  const ForcingSchedule& schedule, const LogitsReader& read,
                  const LogitsReader& read_drafts) {
  const auto length_of = [&](int index) { return static_cast<int>(sequences[index].size()); };
  CachePool pool(capacity);
  std::vector<Running> running;
  int next = 0;
  while (next < std::ssize(sequences) || !running.empty()) {
    while (next < std::ssize(sequences) && (running.empty() || has_room(pool, length_of(next)))) {
      running.push_back({next, acquire(pool, length_of(next))});
      ++next;
    }
    std::vector<StepSequence> step;
    std::vector<int> owners;
    int room = capacity.step_tokens;
    for (auto& [index, sequence] : running) {
      const int position = sequence.position;
      const int count =
          std::min(next_share(schedule, position, length_of(index)), capacity.step_tokens);
      if (count <= room) {
        room -= count;
        const auto tokens = std::span(sequences[index]).subspan(position, count);
        if (read_drafts && position > 0 && position + kForcedDrafts < length_of(index)) {
          read_drafts(index, position, draft_logits(backend, sequence, tokens.front()));
        }
        step.push_back(sequence.feed(tokens, StepOutput::logits));
        owners.push_back(index);
      }
    }
    backend.submit(step);
    if (!hand_over(step, owners, backend.collect().logits, vocab_size, read)) {
      return;
    }
    std::erase_if(running, [&](const Running& entry) {
      const bool ended = entry.sequence.position == length_of(entry.index);
      if (ended) {
        pool.release_slot(entry.sequence.slot);
        pool.release_pages(entry.sequence);
      }
      return ended;
    });
  }
}

}  // namespace moerun
