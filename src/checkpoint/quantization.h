#pragma once

#include <string>
#include <string_view>

#include "checkpoint/format.h"
#include "checkpoint/weight_source.h"

namespace moerun {

// What a model's float matrices are quantized to.
struct Quantization {
  // One format throughout.
  constexpr Quantization(Format all) : feed_forward(all), other(all) {}

  // Feed-forwards hold nearly all of a model's weights, and each matters least.
  static constexpr Quantization q4m() {
    Quantization recipe(Format::affine(4));
    recipe.other = Format::affine(6);
    return recipe;
  }

  // A router keeps 8 bits, since its rounding changes which experts run.
  [[nodiscard]] constexpr Format format_for(Role role) const {
    if (role == Role::router && other.encoding != Encoding::floats) {
      return Format::affine(8);
    }
    if (role == Role::ngram_table) {
      // Its rows are short: 160 in Qwen3.8-Flash-Next.
      return feed_forward.encoding == Encoding::affine
                 ? Format::affine(feed_forward.bits, 32, feed_forward.type)
                 : feed_forward;
    }
    return role == Role::gate || role == Role::up || role == Role::down ? feed_forward : other;
  }

  [[nodiscard]] std::string name() const;

  // For the user, if the weights keep so few bits that answers suffer. Otherwise empty.
  [[nodiscard]] std::string warning() const;

  Format feed_forward;  // Experts too.
  Format other;         // Mixers, the embedding and the head.
};

// "q4m", or the name of a format. Throws an Error that lists them.
Quantization parse_quantization(std::string_view name);

// A summary of those names.
std::string quantization_names();

}  // namespace moerun
