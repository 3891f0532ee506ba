#include "backend/gpu/expert_caches.h"

#include <algorithm>
#include <limits>

namespace moerun::gpu {
namespace {

constexpr int kAny = std::numeric_limits<int>::max();

// With so many tokens for each expert, few go unused, and the products take long enough that it
// pays to fetch the next layers' meanwhile.
constexpr int kLeastRowsToStream = 32;

// StageTables::events: one for each half of the staging area, and this.
constexpr int kCaughtUp = 2;

// Enough to fill the link, and few enough to leave the other SMs to the products.
int streaming_blocks(const Features& card) {
  return std::max(4, card.multiprocessors / 8);
}

}  // namespace

void lend_berths(std::span<const IdleMemory> idle, std::span<const ExpertCache> layers,
                 std::vector<std::vector<Berth>>& berths) {
  std::vector<IdleMemory> left(idle.begin(), idle.end());
  const auto pages_before = [](const IdleMemory& memory, std::int64_t bytes) {
    return memory.page_bytes == 0 ? kAny : static_cast<int>(bytes / memory.page_bytes);
  };
  for (bool has_lent = true; has_lent;) {
    has_lent = false;
    for (std::size_t layer = 0; layer < layers.size(); ++layer) {
      const std::int64_t bytes = layers[layer].expert_bytes;
      const auto lasting = [&](const IdleMemory& memory) {
        return std::tuple(memory.bytes >= bytes, memory.most_tokens,
                          pages_before(memory, memory.bytes));
      };
      const auto best = std::ranges::max_element(left, {}, lasting);
      if (best != left.end() && best->bytes >= bytes &&
          std::ssize(berths[layer]) < layers[layer].experts) {
        best->bytes -= bytes;
        berths[layer].push_back(
            {best->start + best->bytes, best->most_tokens, pages_before(*best, best->bytes)});
        has_lent = true;
      }
    }
  }
}

int ExpertCaches::add(const GatedMlp& source, const GatedMlp* shared, int top_k, int berths,
                      WeightPlacer& placer, PackedMlp& placed) {
  Layer& layer = layers_.emplace_back();
  ExpertCache& cache = layer.cache;
  cache.experts = source.up.weight->experts();
  const HostedMlp hosted = placer.hosted_mlp(source, shared, std::min(berths, cache.experts));
  placed = hosted.mlp;
  layer.top_k = top_k;
  layer.own_berths = std::min(berths, cache.experts);
  layer.own_memory = hosted.berths;
  layer.bring = hosted.home.bring;
  cache.expert_bytes = hosted.expert_bytes;
  cache.home = hosted.home.source;
  cache.wanted = hosted.home.wanted;
  cache.places = hosted.places;
  cache.berths = placer.zeros<Berth>(cache.experts);
  cache.heats = placer.zeros<float>(cache.experts);
  cache.sources = placer.zeros<const std::uint8_t*>(cache.experts + kMaxTokenRows);
  cache.moves = placer.zeros<ExpertMove>(cache.experts);
  cache.move_count = placer.zeros<int>(1);
  return static_cast<int>(layers_.size()) - 1;
}

void ExpertCaches::write_berths(std::span<const IdleMemory> idle, WeightSink& sink) const {
  std::vector<ExpertCache> caches;
  std::vector<std::vector<Berth>> berths;
  for (const Layer& layer : layers_) {
    caches.push_back(layer.cache);
    std::vector<Berth>& own = berths.emplace_back();
    for (int expert = 0; expert < layer.own_berths; ++expert) {
      const std::int64_t offset = std::int64_t{expert} * layer.cache.expert_bytes;
      own.push_back({layer.own_memory + offset, kAny, kAny, expert});
    }
  }
  lend_berths(idle, caches, berths);
  for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
    berths[layer].resize(caches[layer].experts);
    sink.copy(caches[layer].berths, berths[layer].data(), std::span(berths[layer]).size_bytes());
  }
}

std::int64_t ExpertCaches::host_bytes() const {
  std::int64_t bytes = 0;
  for (const Layer& layer : layers_) {
    bytes += std::int64_t{layer.cache.experts} * layer.cache.expert_bytes;
  }
  return bytes;
}

// A layer's own berths are never empty.
std::int64_t ExpertCaches::most_missed_bytes(int tokens) const {
  std::int64_t most = 0;
  for (const Layer& layer : layers_) {
    const int absent = layer.cache.experts - layer.own_berths;
    const std::int64_t count =
        streams(tokens) ? absent
                        : std::min<std::int64_t>(absent, std::int64_t{tokens} * layer.top_k);
    // Loading packs experts in the staging area, so it has room for one.
    most = std::max(most, std::max<std::int64_t>(count, 1) * layer.cache.expert_bytes);
  }
  return most;
}

bool ExpertCaches::streams(int tokens) const {
  const Layer& first = layers_.front();
  return std::int64_t{tokens} * first.top_k >= kLeastRowsToStream * first.cache.experts;
}

void ExpertCaches::begin_step(Pass& pass) const {
  const int halves = streams(pass.tokens()) ? 2 : 1;
  pass.keep_staging(halves * most_missed_bytes(pass.tokens()));
  pass.leave_multiprocessors(streams(pass.tokens()) ? streaming_blocks(pass.card()) : 0);
  for (int layer = 0; streams(pass.tokens()) && layer < halves; ++layer) {
    stream_ahead(pass, layer);
  }
}

void ExpertCaches::fetch(Pass& pass, int layer, Product& form) const {
  if (streams(pass.tokens())) {
    pass.launch(AwaitSignal{pass.tables().events[layer % 2]}, {});
    return;
  }
  AssignBerths job;
  job.step.staging = pass.staging();
  job.routing = form.routing;
  job.is_counted = form.mode == ProductMode::routed;
  assign(pass, layer, job);
  // No two blocks of one token share an expert's strip, so each can fetch its own, while those of
  // the hits compute.
  if (pass.tokens() == 1 && form.path == ProductPath::vector) {
    form.fetch = {layers_[layer].cache.sources, layers_[layer].cache.expert_bytes};
  } else {
    move(pass, layer, pass.card().multiprocessors);
  }
}

// A step that uses most experts finds no berth free before its products.
void ExpertCaches::settle(Pass& pass, int layer, const Routing& routing) const {
  if (pass.tokens() > 1 && std::int64_t{pass.tokens()} * routing.top_k >= routing.experts) {
    AssignBerths job;
    job.step.occasion = Occasion::settle;
    job.step.adds_heat = streams(pass.tokens());
    job.routing = routing;
    job.is_counted = true;
    assign(pass, layer, job);
    move(pass, layer, pass.card().multiprocessors);
  }
  if (streams(pass.tokens())) {
    stream_ahead(pass, layer + 2);
  }
}

void ExpertCaches::assign(Pass& pass, int layer, AssignBerths job) const {
  const Layer& own = layers_[layer];
  job.cache = own.cache;
  job.step.tokens = pass.tokens();
  job.pages = pass.step().pages_written;
  job.traffic = pass.tables().traffic;
  pass.launch(job, {{}, round_up(own.cache.experts, kWarpLanes)});
  if (own.bring.function != nullptr && job.step.occasion != Occasion::settle) {
    pass.launch(own.bring, {});
  }
}

void ExpertCaches::move(Pass& pass, int layer, int blocks) const {
  pass.launch(MoveExperts{layers_[layer].cache}, {{blocks}, MoveExperts::kThreads});
}

// Its half of the staging area is free once all that has been launched so far has ended.
void ExpertCaches::stream_ahead(Pass& pass, int layer) const {
  if (layer >= std::ssize(layers_)) {
    return;
  }
  const auto& events = pass.tables().events;
  pass.launch(Signal{events[kCaughtUp]}, {});
  pass.swap_queues();
  pass.launch(AwaitSignal{events[kCaughtUp]}, {});
  AssignBerths job;
  job.step.occasion = Occasion::ahead;
  job.step.adds_heat = false;
  job.step.staging = pass.staging() + layer % 2 * most_missed_bytes(pass.tokens());
  assign(pass, layer, job);
  move(pass, layer, streaming_blocks(pass.card()));
  pass.launch(Signal{events[layer % 2]}, {});
  pass.swap_queues();
}

}  // namespace moerun::gpu
