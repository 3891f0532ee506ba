// The layers of a stage whose experts live on the host, and the launches that bring them to the
// card.
#pragma once

#include <span>
#include <vector>

#include "backend/gpu/kernels/memory/transfers.h"
#include "backend/gpu/pass.h"

namespace moerun::gpu {

// Memory that berths may use while it is idle: while a step has at most so many tokens, and the
// pool at most so many pages. Its start is needed first.
struct IdleMemory {
  std::uint8_t* start = nullptr;
  std::int64_t bytes = 0;
  int most_tokens = 0;
  std::int64_t page_bytes = 0;  // If it is pages of the pool, from the first on.
};

// Cuts idle memory into berths, as evenly over the layers as its pieces allow, and most lasting
// first. `berths` has those of each layer so far, and no layer gets more than it has experts.
void lend_berths(std::span<const IdleMemory> idle, std::span<const ExpertCache> layers,
                 std::vector<std::vector<Berth>>& berths);

class ExpertCaches {
 public:
  // Places a stack, with so many berths of its own, which start with the first experts. Returns its
  // number among the layers.
  int add(const GatedMlp& source, const GatedMlp* shared, int top_k, int berths,
          WeightPlacer& placer, PackedMlp& placed);

  // Once all are placed, and if they have a sink.
  void write_berths(std::span<const IdleMemory> idle, WeightSink& sink) const;

  [[nodiscard]] bool empty() const { return layers_.empty(); }
  [[nodiscard]] std::int64_t host_bytes() const;

  // The most that one layer can miss in a step of so many tokens.
  [[nodiscard]] std::int64_t most_missed_bytes(int tokens) const;

  // Before the first block.
  void begin_step(Pass& pass) const;

  // Before a layer's products, which `form` describes, and after them.
  void fetch(Pass& pass, int layer, Product& form) const;
  void settle(Pass& pass, int layer, const Routing& routing) const;

 private:
  struct Layer {
    ExpertCache cache;
    int top_k = 0;
    int own_berths = 0;
    std::uint8_t* own_memory = nullptr;
    HostCall bring;  // If its experts are not pinned.
  };

  [[nodiscard]] bool streams(int tokens) const;
  void assign(Pass& pass, int layer, AssignBerths job) const;
  void move(Pass& pass, int layer, int blocks) const;
  void stream_ahead(Pass& pass, int layer) const;

  std::vector<Layer> layers_;
};

}  // namespace moerun::gpu
