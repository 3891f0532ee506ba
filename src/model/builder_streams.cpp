// ModelBuilder's mixes of several streams, and its n-gram embedding.
#include <algorithm>
#include <cmath>
#include <limits>

#include "base/fail.h"
#include "model/builder.h"

namespace moerun {
namespace {

constexpr int kMaxRows = std::numeric_limits<int>::max();

void divide(std::vector<float>& values, double divisor) {
  for (float& value : values) {
    value = static_cast<float>(value / divisor);
  }
}

// The first, if there are several.
int end_of_text(const Config& config) {
  constexpr std::string_view kKey = "eos_token_id";
  std::vector<int> ids;
  try {
    ids = {config.get<int>(kKey)};
  } catch (const Error&) {
    ids = config.get<std::vector<int>>(kKey);
  }
  if (ids.empty() || ids[0] < 0) {
    config.reject(kKey, "n-grams need a token's id here");
  }
  return ids[0];
}

int size_up_to(const Config& config, std::string_view key, int fallback, int least, int most) {
  const int size = config.get<int>(key, fallback);
  if (size < least || size > most) {
    config.reject(key, fmt::format("it must be from {} to {}", least, most));
  }
  return size;
}

}  // namespace

// The model divides the inputs of both sigmoids' products by the count of streams, and takes their
// mean. The gain can do all three.
Norm ModelBuilder::mix_norm(const std::string& module, Role role) {
  Norm result = stream_norm(module + ".hc_norm", role);
  divide(result.gain, model_.streams);
  return result;
}

StreamMix ModelBuilder::stream_mix(const std::string& module, bool injects) {
  const int width = model_.streams * model_.hidden_size;
  const int rank = config_.size("hc_lowrank");
  const auto read = [&](const char* name, int rows, int columns) {
    return weights_.linear({module + ".", name, {1, rows, columns}, Role::key});
  };
  return {read("input_mix_weight_down", rank, width), read("input_mix_weight_up", width, rank),
          injects ? read("block_inject_weight", model_.streams, width) : Linear{}};
}

NgramHash ModelBuilder::ngram_hash(const std::string& module) {
  constexpr int kLongest = 16;
  constexpr int kMostHeads = 1024;  // Of each length.
  const int longest = size_up_to(config_, "ngram_size", 3, 2, kLongest);
  const int each = size_up_to(config_, "heads_per_ngram", 8, 1, kMostHeads);
  const int count = (longest - 1) * each;
  const int least_rows =
      size_up_to(config_, "ngram_vocab_size_base", 20'000'000, 1, kMaxRows / 2 / count);
  IntegerRequest multipliers{module + "layer_multipliers", {}};
  IntegerRequest sizes{module + "ngram_heads_vocab_sizes", {}};
  IntegerRequest offsets{module + "ngram_heads_offsets", {}};
  for (int index = 0; index < longest; ++index) {
    multipliers.made_up.push_back(static_cast<std::int64_t>(random_bits(0, index) | 1));
  }
  for (std::int64_t head = 0, total = 0; head < count; ++head, total += sizes.made_up.back()) {
    offsets.made_up.push_back(total);
    sizes.made_up.push_back((least_rows | 1) + 2 * head);
  }
  const auto read = [&](const IntegerRequest& request, std::int64_t least, std::int64_t most) {
    std::vector<std::int64_t> values = weights_.integers(request);
    for (const std::int64_t value : values) {
      if (value < least || value > most) {
        fail("tensor {} holds {}, but its values must be from {} to {}", request.tensor, value,
             least, most);
      }
    }
    return values;
  };
  NgramHash hash{weights_.integers(multipliers), {}, end_of_text(config_)};
  const std::vector<std::int64_t> rows = read(sizes, 1, kMaxRows / 4);
  const std::vector<std::int64_t> first_rows = read(offsets, 0, kMaxRows / 2);
  for (int head = 0; head < count; ++head) {
    hash.heads.push_back(
        {2 + head / each, static_cast<int>(first_rows[head]), static_cast<int>(rows[head])});
  }
  return hash;
}

NgramEmbedding ModelBuilder::ngram_embedding() {
  const std::string module = scope() + "ple.ple_embedding.";
  NgramEmbedding block;
  block.hash = ngram_hash(module);
  const int heads = static_cast<int>(block.hash.heads.size());
  const int width = config_.size("ple_embed_dim", model_.hidden_size);
  if (width % heads != 0) {
    config_.reject("ple_embed_dim", fmt::format("the {} heads of n-grams must divide it", heads));
  }
  int rows = 0;
  for (const NgramHash::Head& head : block.hash.heads) {
    rows = std::max(rows, head.first_row + head.rows);
  }
  rows = round_up(rows, config_.size("make_ngram_vocab_size_divisible_by", 128));
  block.table =
      weights_.linear({module, "ngram_embedding", {1, rows, width / heads}, Role::ngram_table})
          .weight;
  const int channels = model_.streams * model_.hidden_size;
  block.key = weights_.linear({scope(), "ple.key_proj", {1, channels, width}, Role::key});
  block.value = mixer_output("ple.value_proj", width, false);
  block.key_norm = layer_norm("ple.norm_key");
  divide(block.key_norm.gain, std::sqrt(model_.hidden_size));  // What scales a key's match.
  block.convolution_norm = layer_norm("ple.norm_conv");
  block.convolution = convolution("ple.conv1d", channels, "ple_conv_kernel_size", false);
  block.convolution.dilation = static_cast<int>(block.hash.multipliers.size());
  return block;
}

}  // namespace moerun
