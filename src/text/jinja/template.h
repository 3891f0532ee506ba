#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace moerun::jinja {

struct Block;

using Rewrite = std::function<std::string(std::string_view)>;

// Throws an Error if no template may be so long.
void require_template_size(std::size_t bytes, std::string_view name);

// A Jinja template in the environment that transformers gives chat templates. Safe to share among
// threads. Errors give the template's name and the line.
class Template {
 public:
  // `rewrite` changes each text and string that stands in the source.
  Template(std::string_view source, std::string name, const Rewrite& rewrite = {});

  // `message_ends` gains the length of the output before and after each turn that an outermost
  // loop takes over a message, which is a dict with a role.
  [[nodiscard]] std::string render(const Dict& variables, std::int64_t max_steps = kMaxSteps,
                                   std::vector<std::size_t>* message_ends = nullptr) const;

 private:
  std::string name_;
  std::shared_ptr<const Block> root_;
};

}  // namespace moerun::jinja
