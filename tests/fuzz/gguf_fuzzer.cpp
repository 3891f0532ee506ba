// Any bytes are refused with an Error, or are a GGUF file whose every part can be asked for.
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf/block_matrix.h"
#include "checkpoint/gguf/file.h"
#include "model/load.h"
#include "text/tokenizer.h"

namespace {

template <class Work>
void allowing_errors(const Work& work) {
  try {
    work();
  } catch (const moerun::Error&) {
    return;
  }
}

void use(const moerun::Checkpoint& checkpoint) {
  for (const auto& entry : checkpoint.gguf()->tensors) {
    allowing_errors([&] { moerun::gguf::values_of(entry.second); });
  }
  for (const char* name : {"generation_config.json", "tokenizer_config.json"}) {
    allowing_errors([&] { static_cast<void>(checkpoint.document(name)); });
  }
  allowing_errors([&] {
    const moerun::Tokenizer tokenizer = moerun::Tokenizer::load(checkpoint);
    static_cast<void>(tokenizer.decode(tokenizer.encode("ab <s> é 12", /*add_special=*/true)));
  });
  const moerun::ModelDescription model = moerun::load_checkpoint(checkpoint);
  std::vector<float> last_row(model.head.weight->columns());
  model.head.weight->read_values(0, model.head.weight->rows() - 1, last_row);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  auto bytes = moerun::StoredBytes::of_memory({reinterpret_cast<const char*>(data), size});
  allowing_errors([&] {
    use(moerun::Checkpoint(moerun::gguf::File::open(
        "input-00001-of-00002.gguf", [&](const std::string& /*name*/) { return bytes; })));
  });
  return 0;
}
