// The blocks that keep a state in a slot: the short convolution, Mamba-2 and the delta rule.
#include "backend/gpu/kernels/recurrence/recurrence.h"

#include <algorithm>

#include "backend/gpu/blocks/operation.h"
#include "base/fail.h"

namespace moerun::gpu {
namespace {

DeviceConvolution place_convolution(const Convolution& source, Placer& placer) {
  const int channels = source.channels();
  if (source.width > kTaps || channels % kWarpLanes != 0) {
    fail(
        "the GPU runs convolutions of up to {} taps on a multiple of 32 channels, but the "
        "model "
        "has {} on {}: use --device cpu",
        kTaps, source.width, channels);
  }
  if (source.dilation > 1) {
    fail("the GPU runs a dilated convolution only after n-grams: use --device cpu");
  }
  std::vector<float> taps(std::int64_t{kTaps} * channels);
  for (int channel = 0; channel < channels; ++channel) {
    for (int i = 0; i < source.width; ++i) {
      taps[(kTaps - source.width + i) * channels + channel] =
          source.taps[channel * source.width + i];
    }
  }
  return {.channels = channels,
          .taps = placer.floats(taps),
          .bias = placer.floats(source.bias),
          .history = placer.for_each_slot<float>(kHistoryRows * channels)};
}

// These blocks write rows of `mixed` with no padding.
PackedMatrix place_output(const Linear& output, Placer& placer) {
  if (output.weight->columns() % kTileColumns != 0) {
    fail("the GPU needs {} to have a multiple of {} inputs, but it has {}: use --device cpu",
         output.weight->name(), kTileColumns, output.weight->columns());
  }
  return placer.matrix(output, kTileColumns);
}

LaunchShape convolution_shape(const DeviceConvolution& convolution, int runs) {
  constexpr int kThreads = DeviceConvolution::kThreads;
  return {{ceil_div(convolution.channels, 4 * kThreads), runs}, kThreads};
}

class DeviceShortConvolution final : public DeviceOperation {
 public:
  DeviceShortConvolution(const ShortConvolution& source, Placer& placer)
      : inputs_(placer.projections({&source.input})),
        convolution_(place_convolution(source.convolution, placer)),
        output_(place_output(source.output, placer)) {}

  Product run(Pass& pass) const override {
    GatedConvolution job{convolution_};
    job.projected = pass.project(inputs_);
    job.stride = inputs_.stride;
    job.mixed = pass.scratch_rows<Bf16>(job.channels);
    pass.step().for_each_run_list([&](const RowRun* runs, int count) {
      job.runs = runs;
      pass.launch(job, convolution_shape(job, count));
    });
    return pass.product_by(output_, job.mixed);
  }

 private:
  Projections inputs_;
  DeviceConvolution convolution_;
  PackedMatrix output_;
};

class DeviceRecurrence final : public DeviceOperation {
 public:
  DeviceRecurrence(const Mamba2& source, Placer& placer)
      : DeviceRecurrence(source, placer, {&source.input}, source.head_size, source.state_size) {
    core_.key_heads = source.groups;
    core_.convolved_column = core_.width();
    core_.step_column = core_.width() + core_.convolution.channels;
    core_.key_channel = core_.width();
    core_.query_channel = core_.width() + source.groups * kStateSize;
    core_.skip = placer.floats(source.skip);
    norm_groups_ = source.norm.groups;
  }

  DeviceRecurrence(const DeltaRule& source, Placer& placer)
      : DeviceRecurrence(source, placer, {&source.qkv, &source.z, &source.a, &source.b},
                         source.value_size, source.key_size) {
    core_.is_delta = true;
    core_.has_sigmoid_gate = source.gate_curve == Curve::sigmoid;
    core_.key_heads = source.key_heads;
    core_.cycles_keys = source.cycles_keys;
    core_.gate_column = inputs_.columns[1];
    core_.step_column = inputs_.columns[2];
    core_.beta_column = inputs_.columns[3];
    core_.key_channel = source.key_heads * kStateSize;
    core_.value_channel = 2 * core_.key_channel;
  }

  Product run(Pass& pass) const override {
    const StepLists& step = pass.step();
    Recurrence core = core_;
    core.convolution.projected = pass.project(inputs_);
    core.convolution.stride = inputs_.stride;
    core.raw = pass.scratch_rows<float>(core.width());
    core.mixed = pass.scratch_rows<Bf16>(core.width());
    auto* const squares = pass.scratch_rows<float>(core.width() / kRowsOfSquare);

    Product output = pass.product_by(output_, core.mixed);
    const bool takes_factor =
        norm_groups_ == 1 && !is_tiled(pass.card(), output) && output_.bias == nullptr;
    const bool step_finishes = step.shape.long_sequences == 0 && (core.is_delta || takes_factor);
    if (step.shape.short_runs > 0) {
      run_step(pass, {core, step.short_runs, step.shape.has_lone_rows, step_finishes, squares},
               step.shape.short_runs);
    }
    if (step.shape.long_sequences > 0) {
      run_scan(pass, core);
    }
    if (!step_finishes) {
      const int threads = core.is_delta ? GateAndNorm::kThreads : core.width() / norm_groups_ / 4;
      pass.launch(GateAndNorm{core},
                  {{pass.tokens(), norm_groups_},
                   std::min(round_up(threads, kWarpLanes), GateAndNorm::kThreads)});
    } else if (!core.is_delta) {
      output.factor = {squares, core.width() / kRowsOfSquare, core.width(), core.norm.epsilon};
    }
    return output;
  }

 private:
  template <class Source>
  DeviceRecurrence(const Source& source, Placer& placer, const std::vector<const Linear*>& inputs,
                   int head_rows, int state_size) {
    if (state_size != kStateSize || head_rows % kWarpLanes != 0 || head_rows > kMaxHeadRows) {
      fail(
          "the GPU runs recurrent heads of 32, 64, 96 or 128 with a state of {}, but the model has "
          "heads of {} with a state of {}: use --device cpu",
          kStateSize, head_rows, state_size);
    }
    core_.heads = source.heads;
    core_.head_rows = head_rows;
    core_.convolution = place_convolution(source.convolution, placer);
    core_.step_bias = placer.floats(source.decay.bias);
    core_.rate = placer.floats(source.decay.rate);
    core_.norm = placer.norm(source.norm);
    core_.states = placer.for_each_slot<float>(core_.width() * kStateSize);
    core_.head_history = placer.for_each_slot<HeadInputs>(kHistoryRows * core_.heads);
    inputs_ = placer.projections(inputs);
    output_ = place_output(source.output, placer);
  }

  static void run_step(Pass& pass, RecurrentStep job, int runs) {
    // One SM takes microseconds to store a head's state, so few heads are cut into parts.
    constexpr int kPartRows = 32;
    const Features& card = pass.card();
    const bool needs_cluster = job.is_delta && job.finishes;
    const bool is_cut = runs * job.heads <= card.multiprocessors &&
                        job.head_rows % (2 * kPartRows) == 0 &&
                        (!needs_cluster || card.has_clusters);
    const int parts = is_cut ? job.head_rows / kPartRows : 1;
    // SMs hold twice this many runs' states. More go in waves, and memory would idle between them.
    const int half_wave = std::max(1, card.multiprocessors * kMaxHeadRows / job.width());
    job.runs_ahead = card.has_bulk_copies && runs > 2 * half_wave ? half_wave : 0;
    pass.launch(job, {{job.heads, runs, parts},
                      job.head_rows / parts * kRowLanes,
                      0,
                      needs_cluster ? parts : 1});
  }

  static void run_scan(Pass& pass, const Recurrence& core) {
    const StepLists& step = pass.step();
    auto* const convolved = pass.scratch_rows<float>(core.convolution.channels);
    const LongRuns job{
        core,      step.long_sequences,
        step.legs, reinterpret_cast<Bf16*>(convolved),
        convolved, pass.scratch<LegWeights>(std::int64_t{step.shape.legs} * core.heads)};
    const auto scan_blocks = [&](int block_rows) {
      return Blocks{ceil_div(job.head_rows, block_rows), job.heads, step.shape.long_sequences};
    };
    pass.launch(ScanConvolution{job, pass.card().has_tensor_cores},
                convolution_shape(job.convolution, step.shape.legs));
    if (!pass.card().has_tensor_cores) {
      pass.launch(PlainScan{job},
                  {scan_blocks(PlainScan::kBlockRows), PlainScan::kBlockRows * kRowLanes});
      return;
    }
    pass.launch(WeighLegs{job}, {{ceil_div(job.heads, WeighLegs::kWarps), step.shape.legs},
                                 WeighLegs::kWarps * kWarpLanes});
    pass.launch(RecurrentScan{job},
                {scan_blocks(RecurrentScan::kBlockRows), RecurrentScan::kWarps * kWarpLanes});
  }

  Recurrence core_;  // Without the memory of a step.
  int norm_groups_ = 1;
  Projections inputs_;
  PackedMatrix output_;
};

}  // namespace

template <>
std::unique_ptr<DeviceOperation> place(const ShortConvolution& source, Placer& placer) {
  return std::make_unique<DeviceShortConvolution>(source, placer);
}

template <>
std::unique_ptr<DeviceOperation> place(const Mamba2& source, Placer& placer) {
  return std::make_unique<DeviceRecurrence>(source, placer);
}

template <>
std::unique_ptr<DeviceOperation> place(const DeltaRule& source, Placer& placer) {
  return std::make_unique<DeviceRecurrence>(source, placer);
}

}  // namespace moerun::gpu
