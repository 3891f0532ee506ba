#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/fail.h"

namespace moerun {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr std::string_view kShareKey = "partial_rotary_factor";

// What a kind of scaling reads and changes.
struct Scaling {
  const Config& parameters;
  double theta;
  int trained_context;
  int context;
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

std::vector<float> read_factors(const Scaling& scaling, std::string_view key) {
  const auto list = scaling.parameters.get<std::vector<double>>(key);
  const std::size_t count = scaling.positions.rope.frequencies.size();
  std::vector<float> factors(list.begin(), list.end());
  if (factors.size() != count || std::ranges::any_of(factors, [](float f) { return f <= 0; })) {
    scaling.parameters.reject(key,
                              fmt::format("it must be a list of {} numbers above zero", count));
  }
  return factors;
}

// Each frequency has its own factor. One list serves a whole run, since keys are cached turned.
void scale_longrope(const Scaling& scaling) {
  const std::string length = scaling.context > scaling.trained_context ? "long" : "short";
  const std::vector<float> factors = read_factors(scaling, length + "_factor");
  Rope& rope = scaling.positions.rope;
  for (std::size_t i = 0; i < factors.size(); ++i) {
    rope.frequencies[i] /= factors[i];
  }
  rope.amplitude = static_cast<float>(scaling.parameters.positive(length + "_mscale"));
}

// A whole head's frequencies, of which only the first share turn.
void keep_proportion(std::vector<float>& frequencies, double share) {
  const auto kept = static_cast<std::int64_t>(share * static_cast<double>(frequencies.size()));
  std::fill(frequencies.begin() + kept, frequencies.end(), 0.0F);
}

void scale_proportional(const Scaling& scaling) {
  const double share = scaling.parameters.positive(kShareKey, 1);
  if (share > 1) {
    scaling.parameters.reject(kShareKey, "it must be at most 1");
  }
  keep_proportion(scaling.positions.rope.frequencies, share);
  if (scaling.parameters.has("factor")) {
    scale_linear(scaling);
  }
}

std::string_view type_key(const Config& parameters) {
  return parameters.has("rope_type") ? "rope_type" : "type";
}

bool is_proportional(const Config& parameters) {
  return parameters.get<std::string>(type_key(parameters), "") == "proportional";
}

void apply_scaling(const Scaling& scaling) {
  const Config& parameters = scaling.parameters;
  const std::string_view key = type_key(parameters);
  // A factor without a type is a scaling that we cannot know, not the absence of one.
  const auto type = parameters.has("factor") ? parameters.get<std::string>(key)
                                             : parameters.get<std::string>(key, "default");
  if (type == "linear") {
    scale_linear(scaling);
  } else if (type == "llama3") {
    scale_llama3(scaling);
  } else if (type == "yarn") {
    scale_yarn(scaling);
  } else if (type == "longrope") {
    scale_longrope(scaling);
  } else if (type == "proportional") {
    scale_proportional(scaling);
  } else if (type != "default") {
    parameters.reject(
        key, "only default, linear, llama3, yarn, longrope and proportional are supported");
  }
}

double read_theta(const Config& config, double fallback) {
  const double theta = config.positive("rope_theta", fallback);
  if (theta <= 1) {
    config.reject("rope_theta", "it must be above 1");
  }
  return theta;
}

int read_turned(const Config& config, int head_size, const RopeOptions& options, int fallback) {
  if (!options.default_share) {
    config.allow_only(kShareKey, 1.0);
  }
  if (!config.has(kShareKey)) {
    return fallback;
  }
  const double turned = head_size * config.positive(kShareKey);
  if (turned < 2 || turned > head_size) {
    config.reject(kShareKey, fmt::format("from 2 to {} elements of a head must turn", head_size));
  }
  return static_cast<int>(turned) / 2 * 2;
}

// Elements that do not turn fill the end of each half.
std::vector<int> head_order(int head_size, int turned, bool adjacent_pairs) {
  std::vector<int> order;
  int still = turned;
  for (int half = 0; half < 2; ++half) {
    for (int i = 0; i < turned / 2; ++i) {
      order.push_back(adjacent_pairs ? 2 * i + half : i + half * (turned / 2));
    }
    for (int i = turned / 2; i < head_size / 2; ++i) {
      order.push_back(still++);
    }
  }
  return order;
}

}  // namespace

Positions read_positions(const Config& config, int head_size, const RopeOptions& options,
                         int context) {
  config.allow_only("rope_interleaved", false);
  config.allow_only("rope_traditional", false);
  double theta = read_theta(config, options.default_theta);
  const int usually_turned =
      static_cast<int>(head_size * options.default_share.value_or(1)) / 2 * 2;
  int turned = read_turned(config, head_size, options, usually_turned);
  // With both sections, the old one is what somebody added by hand, and it wins.
  std::optional<Config> parameters;
  for (const std::string_view key : {"rope_parameters", "rope_scaling"}) {
    if (config.has(key) && !config.section(key).empty()) {
      parameters = config.section(key);
      if (!options.layer_type.empty()) {
        parameters = parameters->section(options.layer_type);
      }
      theta = read_theta(*parameters, theta);
      turned = is_proportional(*parameters) ? head_size
                                            : read_turned(*parameters, head_size, options, turned);
      if (parameters->has("full_attention") || parameters->has("sliding_attention")) {
        config.reject(key, "RoPE that differs by layer is not supported");
      }
    }
  }
  Positions positions;
  positions.rope.frequencies = plain_frequencies(turned, static_cast<float>(theta));
  positions.max_context = config.size("max_position_embeddings");
  positions.adjacent_pairs = options.adjacent_pairs;
  if (parameters) {
    constexpr std::string_view kTrained = "original_max_position_embeddings";
    const int trained = config.size(kTrained, parameters->size(kTrained, positions.max_context));
    const int length = context > 0 ? context : positions.max_context;
    apply_scaling({*parameters, theta, trained, length, positions});
  } else if (options.default_proportion > 0) {
    keep_proportion(positions.rope.frequencies, options.default_proportion);
  }
  return positions;
}

HeadLayout head_layout(const Positions& positions, int head_size) {
  Rope rope = positions.rope;
  const int turned = 2 * static_cast<int>(rope.frequencies.size());
  rope.frequencies.resize(head_size / 2);
  return {std::make_shared<Rope>(std::move(rope)),
          head_order(head_size, turned, positions.adjacent_pairs), turned};
}

}  // namespace moerun
