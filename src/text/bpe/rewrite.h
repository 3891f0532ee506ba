// Steps that turn one text into another, which normalizers and decoders are made of.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/bpe/file.h"

namespace moerun::bpe {

using Rewrite = std::function<std::string(std::string_view)>;

// A {"type": "Replace"} step.
Rewrite read_replace(const Field& step);

class Rewrites {
 public:
  explicit Rewrites(const Field& field) : place_(field.place()) {}

  void add(Rewrite step) { steps_.push_back(std::move(step)); }

  // Runs the steps in turn. Throws an Error if they make the text absurdly long.
  [[nodiscard]] std::string apply(std::string_view text) const;

 private:
  std::string place_;
  std::vector<Rewrite> steps_;
};

}  // namespace moerun::bpe
