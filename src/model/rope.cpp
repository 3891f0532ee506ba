#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace moerun {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// What a kind of scaling reads and changes.
struct Scaling {
  const Config& parameters;
  double theta;
  int trained_context;
  Positions& positions;
};

// In f32, as the models were trained: a frequency's last bit is multiplied by the position.
std::vector<float> plain_frequencies(int head_size, float theta) {
  std::vector<float> frequencies(head_size / 2);
  for (std::size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = 1 / std::pow(theta, static_cast<float>(2 * i) / static_cast<float>(head_size));
  }
  return frequencies;
}

// Moves a frequency by that share of the way to frequency / factor.
float slowed(float frequency, double factor, double share) {
  return static_cast<float>(std::lerp(frequency, frequency / factor, std::clamp(share, 0.0, 1.0)));
}

void scale_linear(const Scaling& scaling) {
  const double factor = scaling.parameters.positive("factor");
  for (float& frequency : scaling.positions.rope.frequencies) {
    frequency = slowed(frequency, factor, 1);
  }
}

// Slows the frequencies that turn fewer than `low` times over the trained context, and keeps those
// that turn more than `high` times.
void scale_llama3(const Scaling& scaling) {
  const double factor = scaling.parameters.positive("factor");
  const double low = scaling.parameters.positive("low_freq_factor");
  const double high = scaling.parameters.positive("high_freq_factor");
  if (high < low) {
    scaling.parameters.reject("high_freq_factor", "it must be at least low_freq_factor");
  }
  for (float& frequency : scaling.positions.rope.frequencies) {
    const double turns = scaling.trained_context * (frequency / kTurn);
    if (turns < high) {
      frequency = slowed(frequency, factor, turns <= low ? 1 : (high - turns) / (high - low));
    }
  }
}

double yarn_amplitude(const Config& parameters, double factor) {
  const auto amplitude = [factor](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
  };
  const auto above = parameters.get<double>("mscale", 0);
  const auto below = parameters.get<double>("mscale_all_dim", 0);
  return parameters.positive("attention_factor", above != 0 && below != 0
                                                     ? amplitude(above) / amplitude(below)
                                                     : amplitude(1));
}

// As llama3, but the ramp is linear in the frequency's index, and scores are sharpened.
void scale_yarn(const Scaling& scaling) {
  const Config& parameters = scaling.parameters;
  Positions& positions = scaling.positions;
  std::vector<float>& frequencies = positions.rope.frequencies;
  const auto count = static_cast<double>(frequencies.size());
  const auto index_that_turns = [&](double times) {
    return count * std::log(scaling.trained_context / (times * kTurn)) / std::log(scaling.theta);
  };
  double first = std::max(index_that_turns(parameters.positive("beta_fast", 32)), 0.0);
  double last = std::min(index_that_turns(parameters.positive("beta_slow", 1)), 2 * count - 1);
  if (parameters.get<bool>("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  const double length = first == last ? 0.001 : last - first;
  const double factor = parameters.positive(
      "factor", static_cast<double>(positions.max_context) / scaling.trained_context);
  for (std::size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = slowed(frequencies[i], factor, (static_cast<double>(i) - first) / length);
  }
  positions.rope.amplitude = static_cast<float>(yarn_amplitude(parameters, factor));
  // People add YaRN to a config to lengthen its context, and leave max_position_embeddings alone.
  const double stretched = std::min<double>(factor * scaling.trained_context, Config::kMaxSize);
  positions.max_context = std::max(positions.max_context, static_cast<int>(stretched));
}

void apply_scaling(const Scaling& scaling) {
  const Config& parameters = scaling.parameters;
  const std::string_view key = parameters.has("rope_type") ? "rope_type" : "type";
  // A factor without a type is a scaling that we cannot know, not the absence of one.
  const auto type = parameters.has("factor") ? parameters.get<std::string>(key)
                                             : parameters.get<std::string>(key, "default");
  if (type == "linear") {
    scale_linear(scaling);
  } else if (type == "llama3") {
    scale_llama3(scaling);
  } else if (type == "yarn") {
    scale_yarn(scaling);
  } else if (type != "default") {
    parameters.reject(key, "only default, linear, llama3 and yarn are supported");
  }
}

double read_theta(const Config& config, double fallback) {
  config.allow_only("partial_rotary_factor", 1.0);
  const double theta = config.positive("rope_theta", fallback);
  if (theta <= 1) {
    config.reject("rope_theta", "it must be above 1");
  }
  return theta;
}

}  // namespace

Positions read_positions(const Config& config, int head_size, double default_theta) {
  config.allow_only("rope_interleaved", false);
  config.allow_only("rope_traditional", false);
  double theta = read_theta(config, default_theta);
  // With both sections, the old one is what somebody added by hand, and it wins.
  std::optional<Config> parameters;
  for (const std::string_view key : {"rope_parameters", "rope_scaling"}) {
    if (config.has(key)) {
      parameters = config.section(key);
      theta = read_theta(*parameters, theta);
      if (parameters->has("full_attention") || parameters->has("sliding_attention")) {
        config.reject(key, "RoPE that differs by layer is not supported");
      }
    }
  }
  Positions positions{{plain_frequencies(head_size, static_cast<float>(theta))},
                      config.size("max_position_embeddings")};
  if (parameters) {
    constexpr std::string_view kTrained = "original_max_position_embeddings";
    const int trained = config.size(kTrained, parameters->size(kTrained, positions.max_context));
    apply_scaling({*parameters, theta, trained, positions});
  }
  return positions;
}

}  // namespace moerun
