#include "cli/transcript.h"

#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/json_field.h"
#include "checkpoint/output_file.h"

namespace moerun::cli {

namespace fs = std::filesystem;

Transcript load_transcript(const fs::path& file) {
  const Json document = read_json_file(file);
  const Field messages = Field(document, "", file)["messages"].required();
  Transcript transcript;
  for (const Field& message : messages.items()) {
    const std::string& role = message["role"].text();
    const std::string due = transcript.turns.size() % 2 == 0 ? "user" : "assistant";
    if (role == "system" && !transcript.system && transcript.turns.empty()) {
      transcript.system = message["content"].text();
    } else if (role == due) {
      transcript.turns.push_back(
          {message["content"].text(), message["reasoning_content"].text_or("")});
    } else {
      message["role"].reject_value(fmt::format("it is the {}'s turn", due));
    }
  }
  if (transcript.turns.size() % 2 != 0) {
    messages.reject("must end with a reply of the assistant");
  }
  return transcript;
}

void save_transcript(const Transcript& transcript, const fs::path& file) {
  std::error_code error;
  if (fs::exists(file, error)) {
    try {
      load_transcript(file);
    } catch (const Error&) {
      fail("{} exists and is no saved conversation: name another file", file.string());
    }
  }
  Json messages = messages_of(transcript.turns);
  if (transcript.system) {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", *transcript.system}});
  }
  const Json document = {{"messages", messages}};
  // A full disk must not cost the conversation that was saved before.
  const fs::path partial = fmt::format("{}.partial-{}", file.string(), getpid());
  try {
    write_new_file(partial, document.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
    fs::rename(partial, file, error);
    if (error) {
      fail("cannot write {}: {}", file.string(), error.message());
    }
  } catch (const Error&) {
    fs::remove(partial, error);
    throw;
  }
}

}  // namespace moerun::cli
