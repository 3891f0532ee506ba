#include "runner/download_check.h"

#include <algorithm>

#include "base/fail.h"
#include "base/size_text.h"
#include "checkpoint/gguf/file.h"
#include "engine/memory_budget.h"
#include "model/facts.h"
#include "model/load.h"

namespace moerun {
namespace {

std::int64_t room_of(const Device& device) {
  const ModelDescription none;
  const MemoryBudget budget(device, none, Margin::none);
  return budget.total() + (budget.is_host() ? 0 : budget.host_room());
}

std::int64_t quantized_bytes(const Checkpoint& folder, Quantization quantization) {
  return weight_bytes(load_synthetic(folder.path() / "config.json", 0, quantization));
}

// Of the files' bytes. An n-gram table stays in its file, where it may be the larger part.
std::int64_t loaded_bytes(const ModelOptions& options, const Checkpoint& unfinished,
                          std::int64_t file_bytes) {
  if (const gguf::File* file = unfinished.gguf()) {
    const auto table = file->tensors.find("per_layer_token_embd.weight");
    return file_bytes - (table == file->tensors.end() ? 0 : table->second.data.size());
  }
  const ModelDescription model =
      load_synthetic(unfinished.path() / "config.json", 0, options.quantize);
  const bool has_table = std::ranges::any_of(model.operations(), [](const Operation* operation) {
    return std::holds_alternative<NgramEmbedding>(*operation);
  });
  return options.quantize || has_table ? std::min(file_bytes, weight_bytes(model)) : file_bytes;
}

}  // namespace

void require_room_for_download(const ModelOptions& options, Device device,
                               const Checkpoint& unfinished, std::int64_t file_bytes) {
  // Files may also hold what is never loaded, such as a vision tower.
  const auto fits = [&](std::int64_t bytes) { return bytes - bytes / 16 <= room_of(device); };
  const bool is_folder = unfinished.gguf() == nullptr;
  if (fits(file_bytes) || (options.quantize && !is_folder)) {
    return;
  }
  const std::int64_t bytes = loaded_bytes(options, unfinished, file_bytes);
  while (!fits(bytes)) {
    if (options.device == "auto" && is_gpu(device.kind) && add_next_card(device)) {
      continue;
    }
    const std::int64_t smaller =
        is_folder ? quantized_bytes(unfinished, Quantization::q4m()) : bytes;
    const bool has_floats = smaller < bytes / 3;
    fail("its weights need about {}, and {} has {} free{}. Try {}a model of under {}",
         size_text(bytes), device.name, size_text(room_of(device)),
         is_gpu(device.kind) ? " with the host's memory" : "",
         has_floats && fits(smaller)
             ? fmt::format("--quantize q4m, which needs {}, or ", size_text(smaller))
             : "",
         size_text(room_of(device)));
  }
}

}  // namespace moerun
