// Makes model descriptions. No matrix is read until a backend asks for its rows.
#pragma once

#include <filesystem>
#include <optional>

#include "checkpoint/checkpoint.h"
#include "checkpoint/quantization.h"
#include "model/description.h"

namespace moerun {

class Conversion;

enum class WithDraftHead : bool { no, if_any };

// Throws an Error if the checkpoint has a family or a quantization that moerun lacks.
void require_supported(const Checkpoint& checkpoint);

// Describes a checkpoint, and checks every tensor's presence, type and shape.
// With `quantize`, float matrices are quantized as they are read. `context` is the longest
// sequence that will run, or 0 for the model's own. LongRoPE (Phi) chooses its factors by it.
ModelDescription load_checkpoint(const Checkpoint& checkpoint,
                                 std::optional<Quantization> quantize = std::nullopt,
                                 int context = 0, WithDraftHead with = WithDraftHead::no);

// What to write for a quantized copy of the checkpoint, which is checked as by load_checkpoint.
Conversion plan_conversion(const Checkpoint& checkpoint, Quantization quantization);

// Random weights at a config's shapes: q4 with an 8-bit router, and MXFP4 experts where the config
// has them, unless `quantize` says otherwise. `layers` keeps the first layers alone; 0 keeps all.
ModelDescription load_synthetic(const std::filesystem::path& config_file, int layers = 0,
                                std::optional<Quantization> quantize = std::nullopt,
                                int context = 0, WithDraftHead with = WithDraftHead::no);

}  // namespace moerun
