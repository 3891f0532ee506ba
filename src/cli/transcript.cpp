#include "cli/transcript.h"

#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/json_field.h"
#include "checkpoint/output_file.h"

namespace moerun::cli {
namespace {

namespace fs = std::filesystem;

Json document_of(const Transcript& transcript) {
  Json messages = messages_of(transcript.turns);
  if (transcript.system) {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", *transcript.system}});
  }
  return {{"messages", messages}};
}

// None if the file has anything that saving would not write, as a request with tools does.
std::optional<Transcript> saved_in(const fs::path& file) {
  if (std::error_code ignored; !fs::is_regular_file(file, ignored)) {
    return std::nullopt;
  }
  try {
    const Transcript saved = load_transcript(file);
    return document_of(saved) == read_json_file(file) ? std::optional(saved) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

void require_replaceable(const fs::path& file, const Transcript& replacement) {
  std::error_code ignored;
  if (!fs::exists(file, ignored) || fs::file_size(file, ignored) == 0) {
    return;
  }
  const std::optional<Transcript> saved = saved_in(file);
  if (!saved) {
    fail("{} exists and is no saved conversation: name another file", file.string());
  }
  if (replacement.turns.empty() && !saved->turns.empty()) {
    fail("{} has a conversation, and this one is empty. To go on with it, use /load",
         file.string());
  }
}

// A full disk must not cost what the file had. A link stays a link, and a private file private.
void replace_file(const fs::path& file, std::string_view text) {
  const fs::path target = fs::weakly_canonical(fs::absolute(file));
  if (!fs::is_directory(target.parent_path())) {
    fail("cannot write {}: there is no such folder", file.string());
  }
  const fs::path partial = fmt::format("{}.partial-{}", target.string(), getpid());
  const OutputFile output(partial, IfExists::fail);
  try {
    if (fs::exists(target)) {
      fs::permissions(partial, fs::status(target).permissions());
    }
    output.write_at(0, text);
    output.sync();
    fs::rename(partial, target);
  } catch (const std::runtime_error&) {
    fs::remove(partial);
    throw;
  }
}

}  // namespace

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
  require_replaceable(file, transcript);
  try {
    replace_file(
        file, document_of(transcript).dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
  } catch (const fs::filesystem_error& error) {
    fail("cannot write {}: {}", file.string(), error.code().message());
  }
}

}  // namespace moerun::cli
