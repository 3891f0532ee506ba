// What is planned for GPUs, without one: memory, the cache of experts, and the pieces of attention.
#include "engine/placement.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <map>
#include <numeric>
#include <set>

#include "backend/gpu/attention_plan.h"
#include "backend/gpu/expert_caches.h"
#include "engine/capacity.h"
#include "generators.h"
#include "model/facts.h"
#include "model/load.h"

namespace moerun {
namespace {

using namespace gpu;

constexpr std::int64_t kGigabyte = 1'000'000'000;

const ModelDescription& model_of(const std::string& name, int layers = 0) {
  static std::map<std::pair<std::string, int>, ModelDescription> models;
  const auto [entry, is_new] = models.try_emplace({name, layers});
  if (is_new) {
    entry->second = load_synthetic("configs/" + name + ".json", layers);
  }
  return entry->second;
}

Capacity served(const Device& device, const std::string& name) {
  Capacity capacity = plan_capacity(device, model_of(name), serving_demand(32));
  EXPECT_TRUE(fits_in_memory(device, model_of(name), capacity)) << name;
  return capacity;
}

TEST(Placement, TenGigabytesServeAnAgentsContext) {
  Device device = imagined_device(10 * kGigabyte);
  for (const int multiprocessors : {46, 170}) {
    device.cards[0].multiprocessors = multiprocessors;
    EXPECT_GE(served(device, "qwen3.5-35b-a3b").context, 65536);
    EXPECT_GE(served(device, "qwen3-30b-a3b").context, 32768);
  }
}

TEST(Placement, AModelWithWideWindowsGivesUpStepsAndSequencesForItsContext) {
  const ModelDescription& model = model_of("gemma-4-31b");
  EXPECT_GE(served(imagined_device(32 * kGigabyte), "gemma-4-31b").context, 32768);
  for (const auto& [gigabytes, demand] :
       {std::pair(24, Demand{.positions = {1}, .growth = 32768}), {80, serving_demand(32)}}) {
    const Device device = imagined_device(gigabytes * kGigabyte);
    Demand asked = demand;
    asked.context = gigabytes == 24 ? 32768 : 131072;
    EXPECT_TRUE(fits_in_memory(device, model, plan_capacity(device, model, asked))) << gigabytes;
  }
}

TEST(Placement, ExpertsThatStayOnTheCardTakeNoneOfTheHost) {
  Device device = imagined_device(22 * kGigabyte);
  device.host_free_bytes = 60 * kGigabyte;
  const MemoryNeed need =
      memory_need(device, model_of("gpt-oss-120b"), served(device, "gpt-oss-120b"));
  EXPECT_LT(need.host, 54 * kGigabyte);
}

TEST(Placement, ARefusalSaysWhetherTheCardOrTheHostIsTooSmall) {
  const ModelDescription& model = model_of("gpt-oss-120b");
  const auto refusal = [&](int card, int host) -> std::string {
    Device device = imagined_device(card * kGigabyte);
    device.host_free_bytes = host * kGigabyte;
    try {
      require_memory(device, model, plan_capacity(device, model, serving_demand(1)));
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  };
  const auto says = [](const std::string& text, const char* words) {
    return text.find(words) != std::string::npos;
  };
  EXPECT_PRED2(says, refusal(1, 100), "Try --device cpu");
  EXPECT_PRED2(says, refusal(12, 32), "of host memory, which has 32.00 GB free");
  EXPECT_EQ(refusal(12, 100), "");
}

Device card_with_free(std::int64_t bytes) {
  Device device = imagined_device(bytes);
  device.memory_cap.reset();
  return device;
}

std::int64_t served_bytes(const Device& device, const std::string& name) {
  return memory_need(device, model_of(name), served(device, name)).total();
}

TEST(Placement, ADesktopKeepsAGibibyteIfTheModelAllowsIt) {
  for (const char* name : {"lfm2-8b-a1b", "qwen3-30b-a3b"}) {
    EXPECT_LE(served_bytes(card_with_free(7 * kGigabyte), name), 7 * kGigabyte - (1 << 30));
  }
  EXPECT_GE(served(card_with_free(kGigabyte), "smollm2-135m-instruct").context, 4096);
}

// Such a card reports the host's page cache as used, and filling it could hang the host.
TEST(Placement, AnIntegratedCardTakesHalfOfWhatTheWeightsLeaveOfTheHost) {
  const std::string name = "qwen3-30b-a3b";
  const auto bytes_if_it_reports = [&](std::int64_t free) {
    Device device = card_with_free(free);
    device.cards[0].shares_host_memory = true;
    device.host_free_bytes = 40 * kGigabyte;
    return served_bytes(device, name);
  };
  const std::int64_t bytes = bytes_if_it_reports(kGigabyte);
  EXPECT_EQ(bytes, bytes_if_it_reports(40 * kGigabyte));
  EXPECT_LE(bytes, (40 * kGigabyte + weight_bytes(model_of(name))) / 2);
}

Device any_cards() {
  Device device = imagined_device(0);
  device.memory_cap.reset();
  device.cards.resize(std::max(*from_to(-1, 3), 1), device.cards[0]);
  int ordinal = 0;
  for (Card& card : device.cards) {
    card.ordinal = ordinal++;
    card.free_bytes = *from_to(10, 60) * kGigabyte / 10;
  }
  if (*one_in(2)) {
    device.memory_cap = *from_to(10, 60) * kGigabyte / 10;
  }
  device.host_free_bytes = *from_to(1, 12) * kGigabyte;
  return device;
}

Demand any_demand() {
  Demand demand = serving_demand(*from_to(1, 32));
  if (*one_in(2)) {
    demand = {.positions = std::vector<std::int64_t>(*from_to(1, 4), *from_to(1, 3000)),
              .growth = *one_in(2) ? kMaxContext : *from_to(0, 500),
              .step_tokens = *from_to(1, 9000)};
  }
  demand.context = *one_in(4) ? std::optional(*from_to(3000, 40'000)) : std::nullopt;
  demand.cache_type = *one_in(2) ? CacheType::q8 : CacheType::bf16;
  return demand;
}

void check_stages(const Device& device, const ModelDescription& model, const Capacity& capacity) {
  RC_ASSERT(capacity.stages.size() == device.cards.size());
  int next = 0;
  for (int stage = 0; stage < capacity.stage_count(); ++stage) {
    const BlockRange blocks = capacity.stages[stage].blocks;
    RC_ASSERT((blocks.first == next && blocks.end > next));
    RC_ASSERT((next == 0 || model.blocks[next].layer != model.blocks[next - 1].layer));
    next = blocks.end;
    const std::int64_t free = device.cards[stage].free_bytes;
    RC_ASSERT(stage_need(device, model, capacity, stage).total() <
              std::min(free, device.memory_cap.value_or(free)));
  }
  RC_ASSERT(next == std::ssize(model.blocks));
}

TEST(Placement, APlanThatFitsMeetsTheDemandWithinEachCardAndTheHost) {
  int offloaded = 0;
  int resident = 0;
  EXPECT_TRUE(rc::check([&] {
    const ModelDescription& model = model_of(
        *rc::gen::element<std::string>("qwen3.5-35b-a3b", "gpt-oss-20b", "lfm2-8b-a1b"), 8);
    const Device device = any_cards();
    const Demand demand = any_demand();
    const Capacity capacity = plan_capacity(device, model, demand);
    if (!fits_in_memory(device, model, capacity)) {
      return;
    }
    ++(capacity.has_experts_on_host() ? offloaded : resident);
    check_stages(device, model, capacity);
    const MemoryNeed need = memory_need(device, model, capacity);
    RC_ASSERT(need.host + host_prefix_bytes(need, capacity) <= device.host_free_bytes);
    RC_ASSERT(capacity.context >= demand.positions.front());
    RC_ASSERT(capacity.pages * kPageTokens >= capacity.context);
    RC_ASSERT(capacity.slots >= std::ssize(demand.positions));
    RC_ASSERT(capacity.step_tokens >= capacity.slots);
    RC_ASSERT(capacity.cache_type == demand.cache_type);
    if (demand.context && demand.growth == kMaxContext) {
      RC_ASSERT(capacity.context == *demand.context);
    }
  }));
  EXPECT_GT(offloaded, 10);
  EXPECT_GT(resident, 10);
}

// One layer's cache, in which an expert is one byte that holds its number.
class TinyCache {
 public:
  TinyCache(int experts, const std::vector<Berth>& berths)
      : home_(experts),
        card_(experts),
        staging_(experts),
        berths_(berths),
        heats_(experts),
        places_(experts),
        sources_(experts),
        moves_(experts) {
    std::iota(home_.begin(), home_.end(), 0);
    berths_.resize(experts);
    for (int index = 0; index < experts; ++index) {
      berths_[index].memory = &card_[index];
    }
  }

  // As the kernels do it. Returns the experts that were missing.
  std::set<int> run(CacheStep step, const std::vector<int>& uses) {
    const int experts = static_cast<int>(home_.size());
    const ExpertCache cache{
        experts,       1,       berths_.data(), heats_.data(), places_.data(), sources_.data(),
        moves_.data(), nullptr, home_.data()};
    step.staging = staging_.data();
    for (int index = 0; index < experts; ++index) {
      policy_.weigh_expert(cache, step, index, uses[index], heats_[index]);
    }
    for (int index = 0; index < experts; ++index) {
      policy_.weigh_berth(cache, step, index, Berth(berths_[index]));
    }
    std::set<int> missing;
    for (int index = 0; index < experts; ++index) {
      policy_.rank_berth(cache, index);
      if (policy_.is_missing(index)) {
        missing.insert(index);
      }
    }
    for (const int expert : missing) {
      policy_.place_miss(cache, step, expert, static_cast<int>(missing.size()));
    }
    for (const ExpertMove& move : std::span(moves_).first(missing.size())) {
      if (move.to != nullptr) {
        *move.to = *move.from;
      }
    }
    return missing;
  }

  // The step writes over the berths that it has taken back.
  void spoil(const CacheStep& step) {
    for (const Berth& berth : berths_) {
      if (step.tokens > berth.most_tokens || step.pages > berth.most_pages) {
        *berth.memory = kSpoiled;
      }
    }
  }

  [[nodiscard]] int found(int expert) const { return *places_[expert]; }

  // Each is in one berth, which has its bytes.
  [[nodiscard]] std::set<int> kept() const {
    std::set<int> experts;
    for (const Berth& berth : berths_) {
      RC_ASSERT((berth.expert < 0 || *berth.memory == berth.expert));
      RC_ASSERT((berth.expert < 0 || experts.insert(berth.expert).second));
    }
    return experts;
  }

 private:
  static constexpr std::uint8_t kSpoiled = 255;

  std::vector<std::uint8_t> home_;
  std::vector<std::uint8_t> card_;
  std::vector<std::uint8_t> staging_;
  std::vector<Berth> berths_;
  std::vector<float> heats_;
  std::vector<const std::uint8_t*> places_;
  std::vector<const std::uint8_t*> sources_;
  std::vector<ExpertMove> moves_;
  CachePolicy policy_{};
};

constexpr Berth kOwnBerth{nullptr, 1 << 30, 1 << 30};

TEST(CachePolicy, EveryChosenExpertIsWhereItsPlaceSaysAndNoneThatWasKeptIsFetched) {
  EXPECT_TRUE(rc::check([] {
    const int experts = *from_to(1, 24);
    std::vector<Berth> berths(*from_to(0, experts));
    for (Berth& berth : berths) {
      berth = *one_in(2) ? kOwnBerth : Berth{nullptr, *from_to(1, 40), *from_to(0, 30)};
    }
    TinyCache cache(experts, berths);
    for (int pages = 0; pages < 30; ++pages) {
      CacheStep step{.tokens = *one_in(3) ? *from_to(2, 50) : 1, .pages = pages};
      std::vector<int> uses(experts);
      for (int token = 0; token < std::min(step.tokens + 1, 12); ++token) {
        ++uses[*from_to(0, experts - 1)];
      }
      const bool streams = step.tokens > 25;
      step.occasion = streams ? Occasion::ahead : Occasion::needed;
      step.adds_heat = !streams;
      const std::set<int> before = cache.kept();
      const std::set<int> missing = cache.run(step, streams ? std::vector<int>(experts) : uses);
      cache.spoil(step);
      for (int expert = 0; expert < experts; ++expert) {
        RC_ASSERT((uses[expert] == 0 || cache.found(expert) == expert));
        RC_ASSERT((streams || uses[expert] > 0 || !missing.contains(expert)));
      }
      const auto is_taken_back = [&](const Berth& berth) {
        return step.tokens > berth.most_tokens || step.pages > berth.most_pages;
      };
      const auto was_kept = [&](int expert) { return before.contains(expert); };
      RC_ASSERT(std::ranges::count_if(missing, was_kept) <=
                std::ranges::count_if(berths, is_taken_back));
      if (step.tokens > 1) {
        cache.run({Occasion::settle, streams, step.tokens, pages}, uses);
      }
    }
  }));
}

TEST(CachePolicy, ALongPromptLeavesTheExpertsThatItUsedMost) {
  EXPECT_TRUE(rc::check([] {
    const int berths = *from_to(1, 15);
    TinyCache cache(16, std::vector(berths, kOwnBerth));
    std::vector<int> uses(16);
    for (int token = *from_to(0, 20); token > 0; --token) {
      std::ranges::fill(uses, 0);
      uses[*from_to(0, 15)] = 1;
      cache.run({.tokens = 1}, uses);
    }
    std::iota(uses.begin(), uses.end(), 100);
    std::ranges::rotate(uses, uses.begin() + *from_to(0, 15));
    cache.run({Occasion::ahead, false, 2000}, std::vector<int>(16));
    cache.run({Occasion::settle, true, 2000}, uses);
    const std::set<int> kept = cache.kept();
    for (int expert = 0; expert < 16; ++expert) {
      RC_ASSERT(kept.contains(expert) == (uses[expert] >= 116 - berths));
    }
  }));
}

TEST(CachePolicy, LentBerthsLieApartInMemoryThatIsIdleWhileTheyServe) {
  EXPECT_TRUE(rc::check([] {
    constexpr int kPieceBytes = 1000;
    std::vector<std::uint8_t> memory(4 * kPieceBytes);
    std::vector<IdleMemory> idle(*from_to(0, 4));
    for (std::size_t index = 0; index < idle.size(); ++index) {
      idle[index] = {&memory[index * kPieceBytes], *from_to(0, kPieceBytes), *from_to(1, 99),
                     *one_in(2) ? 0 : *from_to(1, 50)};
    }
    std::vector<ExpertCache> layers(*from_to(1, 4));
    for (ExpertCache& layer : layers) {
      layer = {*from_to(1, 16), *from_to(10, 200)};
    }
    std::vector<std::vector<Berth>> berths(layers.size());
    lend_berths(idle, layers, berths);

    std::vector<std::int64_t> left(idle.size());
    std::ranges::transform(idle, left.begin(), &IdleMemory::bytes);
    for (std::size_t layer = 0; layer < layers.size(); ++layer) {
      const int bytes = layers[layer].expert_bytes;
      RC_ASSERT(std::ssize(berths[layer]) <= layers[layer].experts);
      for (const Berth& berth : berths[layer]) {
        const std::int64_t index = (berth.memory - memory.data()) / kPieceBytes;
        const IdleMemory& piece = idle.at(index);
        const std::int64_t offset = berth.memory - piece.start;
        RC_ASSERT(offset + bytes <= piece.bytes);
        RC_ASSERT(berth.most_tokens <= piece.most_tokens);
        RC_ASSERT(berth.most_pages * piece.page_bytes <= offset);
        RC_ASSERT(std::count(berth.memory, berth.memory + bytes, 0) == bytes);
        std::fill_n(berth.memory, bytes, 1);
        left[index] -= bytes;
      }
    }
    for (std::size_t layer = 0; layer < layers.size(); ++layer) {
      const auto has_room = [&](std::int64_t bytes) { return bytes >= layers[layer].expert_bytes; };
      RC_ASSERT((std::ssize(berths[layer]) == layers[layer].experts ||
                 std::ranges::none_of(left, has_room)));
    }
  }));
}

// Each row has every split once, and the partials of split rows are where their merge reads them.
void check_pieces(const AttentionPlan& plan, const std::vector<Piece>& rows, int most_partials) {
  std::vector<std::set<int>> splits(rows.size());
  std::vector<int> counts(rows.size());
  std::map<int, SplitRow> merges;
  for (const SplitRow& merge : plan.split_rows) {
    RC_ASSERT((merge.splits == 0 || merges.emplace(merge.row, merge).second));
  }
  std::set<int> partials;
  for (const std::vector<Piece>* pieces : {&plan.lone_rows, &plan.bands, &plan.sparse_rows}) {
    for (const Piece& piece : *pieces) {
      for (int index = 0; index < piece.rows; ++index) {
        const int row = piece.first_row + index;
        RC_ASSERT(piece.slot == rows.at(row).slot);
        RC_ASSERT(piece.first_position + index == rows[row].first_position);
        RC_ASSERT((piece.split < piece.splits && splits[row].insert(piece.split).second));
        RC_ASSERT(merges.contains(row) == (piece.splits > 1));
        counts[row] = piece.splits;
        if (piece.splits > 1) {
          const int partial = piece.first_partial + index * piece.splits + piece.split;
          RC_ASSERT((partial < most_partials && partials.insert(partial).second));
          RC_ASSERT(merges[row].first_partial + piece.split == partial);
          RC_ASSERT(merges[row].splits == piece.splits);
        }
      }
    }
  }
  for (std::size_t row = 0; row < rows.size(); ++row) {
    RC_ASSERT((counts[row] > 0 && std::ssize(splits[row]) == counts[row]));
  }
}

TEST(AttentionPlanner, CoversEveryRowOnceWithinItsBounds) {
  EXPECT_TRUE(rc::check([] {
    AttentionKind kind{.kv_heads = *from_to(1, 8), .group = *from_to(1, 16)};
    if (*one_in(3)) {
      (*one_in(2) ? kind.window : kind.segment) = *from_to(1, 9000);
    } else if (*one_in(3)) {
      kind.sparse_from = *from_to(1, 700);
    } else if (*one_in(3)) {
      kind.column_parts = 4;
    }
    const AttentionPlanner planner(kind, *from_to(1, 170));
    for (int step = 0; step < 10; ++step) {
      std::vector<Piece> sequences(*one_in(2) ? *from_to(1, 3) : *from_to(1, 40));
      std::vector<Piece> rows;
      for (int slot = 0; slot < std::ssize(sequences); ++slot) {
        const int position = *one_in(3) ? *from_to(0, 100'000) : *from_to(0, 600);
        const int count = *one_in(4) ? *from_to(2, *one_in(4) ? 300 : 12) : 1;
        sequences[slot] = {static_cast<int>(rows.size()), count, position, slot};
        for (int row = 0; row < count; ++row) {
          rows.push_back({.first_position = position + row, .slot = slot});
        }
      }
      const int tokens = static_cast<int>(rows.size());
      const AttentionPlan plan = planner.plan(sequences);
      const PieceCounts most = planner.most_pieces(tokens, static_cast<int>(sequences.size()));
      RC_ASSERT(std::ssize(plan.lone_rows) <= most.lone_rows);
      RC_ASSERT(std::ssize(plan.bands) <= most.bands);
      RC_ASSERT(std::ssize(plan.sparse_rows) <= most.sparse_rows);
      RC_ASSERT((kind.column_parts == 1 || plan.lone_rows.empty()));
      const auto is_sparse = [&](const Piece& row) {
        return row.first_position >= kind.sparse_from;
      };
      const auto starts_sparse_row = [&](const Piece& piece) {
        return piece.rows == 1 && piece.split == 0 && is_sparse(piece);
      };
      RC_ASSERT(std::ranges::count_if(plan.sparse_rows, starts_sparse_row) ==
                std::ranges::count_if(rows, is_sparse));
      RC_ASSERT(std::ssize(plan.split_rows) <= most.split_rows);
      check_pieces(plan, rows, planner.most_partials(tokens));
    }
  }));
}

}  // namespace
}  // namespace moerun
