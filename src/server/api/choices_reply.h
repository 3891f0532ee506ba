// What OpenAI's completions and chat completions share: an envelope around a list of choices.
#pragma once

#include <string>
#include <string_view>

#include "server/generation.h"

namespace moerun::server {

// The choices that a request wants of each prompt.
int read_copies(const Field& body);

// Scores are kept as their JSON text, which takes a tenth of the memory that their values would.
class ChoicesReply : public Reply {
 public:
  void end() override;

  // A whole answer is there twice while it is put together.
  [[nodiscard]] std::size_t held_bytes() const override {
    return Reply::held_bytes() + (streams() ? 0 : 2 * answer_bytes_);
  }

 protected:
  struct Names {
    const char* id_prefix;
    const char* whole;
    const char* chunk;
  };

  ChoicesReply(const ApiRequest& request, const Names& names, int choices);

  // Appends the JSON of a choice in a whole answer, and lets go of it.
  virtual void write_choice(int index, std::string& text) = 0;

  void send_choice(std::string_view choice);

  // Counts what a whole answer will have.
  void count_text(std::string_view text) { answer_bytes_ += most_json_bytes(text); }

  // Adds an element to the JSON of a list without its brackets, and counts it.
  void add_to_list(std::string& elements, const Json& value);

  static Json finish_reason(Ending ending);

  [[nodiscard]] const ServedModel& model() const { return model_; }

 private:
  const ServedModel& model_;
  int choices_;
  bool includes_usage_;
  std::string opening_;  // Of the envelope, up to its first choice.
  std::size_t answer_bytes_;
};

}  // namespace moerun::server
