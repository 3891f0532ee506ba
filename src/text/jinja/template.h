#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace moerun::jinja {

struct Block;

// Throws an Error if no template may be so long.
void require_template_size(std::size_t bytes, std::string_view name);

// A Jinja template in the environment that transformers gives chat templates. Safe to share among
// threads. Errors give the template's name and the line.
class Template {
 public:
  Template(std::string_view source, std::string name);

  [[nodiscard]] std::string render(const Dict& variables, std::int64_t max_steps = kMaxSteps) const;

 private:
  std::string name_;
  std::shared_ptr<const Block> root_;
};

}  // namespace moerun::jinja
