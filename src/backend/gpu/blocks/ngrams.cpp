// The n-gram embedding. Its table stays on the host, which may not know a step's tokens yet. So a
// kernel lists them, and the queue then calls the host for their rows.
#include "backend/gpu/kernels/stream/ngrams.h"

#include <algorithm>
#include <cmath>

#include "backend/gpu/blocks/operation.h"
#include "base/fail.h"
#include "base/thread_pool.h"
#include "model/ngram_rows.h"

namespace moerun::gpu {
namespace {

// The host's part, and the pinned memory that it shares with the kernels.
class TableReader {
 public:
  TableReader(const NgramEmbedding& source, Placer& placer)
      : hash_(source.hash),
        table_(source.table),
        width_(round_up(source.key.weight->columns(), kTileColumns)) {
    const std::int64_t tokens = placer.capacity.step_tokens;
    const std::int64_t found_bytes = tokens * width_ * std::int64_t{sizeof(Bf16)};
    listed_ = placer.pinned((1 + tokens * length()) * std::int64_t{sizeof(int)});
    found_ = placer.pinned(found_bytes);
    if (found_) {
      std::fill_n(found_.get(), found_bytes, 0);
      pool_.emplace();
    }
  }

  [[nodiscard]] int length() const { return static_cast<int>(hash_.multipliers.size()); }
  [[nodiscard]] int width() const { return width_; }
  [[nodiscard]] int* listed() const { return reinterpret_cast<int*>(listed_.get()); }
  [[nodiscard]] Bf16* found() const { return reinterpret_cast<Bf16*>(found_.get()); }

  [[nodiscard]] HostCall call() {
    return {[](void* reader) { static_cast<TableReader*>(reader)->read_or_spoil(); }, this};
  }

 private:
  // The driver calls this, so it must not throw. If the file can no longer be read, the step's
  // logits are not finite, which ends its requests with a word about damaged weights.
  void read_or_spoil() noexcept {
    try {
      read();
    } catch (const std::exception&) {
      for (int token = 0; token < listed()[0]; ++token) {
        found()[std::int64_t{token} * width_] = to_bf16(NAN);
      }
    }
  }

  // A row may have to come from the disk, so even one token's are read side by side.
  void read() {
    std::vector<int> rows;
    for (int token = 0; token < listed()[0]; ++token) {
      const int* first = listed() + 1 + token * length();
      const int* end = std::find(first, first + length(), kBeforeStart);
      std::ranges::copy(ngram_rows(hash_, {first, end}), std::back_inserter(rows));
    }
    const std::int64_t heads = std::ssize(hash_.heads);
    const int columns = table_->columns();
    std::vector<float> buffers(std::int64_t{pool_->size()} * columns);
    pool_->parallel_for(std::ssize(rows), [&](std::int64_t index, int thread) {
      const std::span values = std::span(buffers).subspan(thread * columns, columns);
      table_->read_values(0, rows[index], values);
      std::ranges::transform(values, found() + index / heads * width_ + index % heads * columns,
                             to_bf16);
    });
  }

  NgramHash hash_;
  MatrixPtr table_;
  int width_;  // Of a token's rows together, padded with zeros.
  std::shared_ptr<std::uint8_t> listed_;
  std::shared_ptr<std::uint8_t> found_;
  std::optional<ThreadPool> pool_;
};

class DeviceNgrams final : public DeviceOperation {
 public:
  DeviceNgrams(const NgramEmbedding& source, Placer& placer)
      : reader_(std::make_unique<TableReader>(source, placer)),
        inputs_(placer.projections({&source.key, &source.value})),
        ids_(placer.history<TokenId>(reader_->length() - 1, 1)) {
    const Convolution& convolution = source.convolution;
    if (const int span = std::max(convolution.span(), reader_->length() - 1); span > kLegRows) {
      fail("the GPU's n-grams look up to {} tokens back, but the model's look {}: use --device cpu",
           kLegRows, span);
    }
    gate_.key_norm = placer.norm(source.key_norm);
    gate_.convolution_norm = placer.norm(source.convolution_norm);
    const int channels = convolution.channels();
    std::vector<float> taps(convolution.taps.size());
    for (int channel = 0; channel < channels; ++channel) {
      for (int back = 0; back < convolution.width; ++back) {
        taps[back * channels + channel] =
            convolution.taps[(channel + 1) * convolution.width - 1 - back];
      }
    }
    convolve_.history = placer.history<float>(convolution.span(), channels);
    convolve_.taps = placer.floats(taps);
    convolve_.bias = placer.floats(convolution.bias);
    convolve_.width = convolution.width;
    convolve_.dilation = convolution.dilation;
  }

  Product run(Pass& pass) const override {
    float* const projected = pass.project(inputs_, pass.dense_path(), Order::alone, look_up(pass));
    const NgramResults results{pass.start().stream, pass.streams(), pass.scale(), projected,
                               inputs_.stride};
    GateNgrams gate = gate_;
    static_cast<NgramResults&>(gate) = results;
    LaunchShape shape = pass.stream_shape();
    shape.blocks.y = pass.streams().count;
    pass.launch(gate, shape);

    ConvolveNgrams convolve = convolve_;
    static_cast<NgramResults&>(convolve) = results;
    const int parts = ceil_div(convolve.history.width, 4 * ConvolveNgrams::kThreads);
    pass.step().for_each_run_list([&](const RowRun* runs, int count) {
      convolve.runs = runs;
      pass.launch(convolve, {{parts, count}, ConvolveNgrams::kThreads});
    });
    return {};
  }

 private:
  const Bf16* look_up(Pass& pass) const {
    pass.step().for_each_run_list([&](const RowRun* runs, int count) {
      pass.launch(ListNgrams{runs, pass.step().rows, pass.last_sampled(), ids_, pass.tokens(),
                             reader_->length(), reader_->listed()},
                  {{count}, kWarpLanes});
    });
    pass.launch(reader_->call(), {});
    Bf16* const rows = pass.scratch_rows<Bf16>(reader_->width());
    pass.launch(BringNgrams{reader_->found(), rows, reader_->width()},
                {{pass.tokens()}, BringNgrams::kThreads});
    return rows;
  }

  std::unique_ptr<TableReader> reader_;
  Projections inputs_;
  RowHistory<TokenId> ids_;
  GateNgrams gate_;  // Both without the memory of a step.
  ConvolveNgrams convolve_;
};

}  // namespace

template <>
std::unique_ptr<DeviceOperation> place(const NgramEmbedding& source, Placer& placer) {
  return std::make_unique<DeviceNgrams>(source, placer);
}

}  // namespace moerun::gpu
