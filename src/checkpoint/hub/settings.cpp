#include "checkpoint/hub/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <cstring>

#include "base/fail.h"
#include "base/files.h"

namespace moerun::hub {
namespace {

namespace fs = std::filesystem;

// An empty variable counts as unset.
std::string variable(const char* name, const std::string& fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

// Replaces $NAME and ${NAME}, where that variable is set.
std::string with_variables(std::string text) {
  constexpr std::string_view kNameLetters =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
  for (std::size_t at = text.find('$'); at != text.npos; at = text.find('$', at)) {
    const std::size_t braces = text[at + 1] == '{' ? 1 : 0;
    const std::size_t first = at + 1 + braces;
    const std::size_t end = std::min(text.find_first_not_of(kNameLetters, first), text.size());
    const char* const value = std::getenv(text.substr(first, end - first).c_str());
    if (value != nullptr && (braces == 0 || text[end] == '}')) {
      text.replace(at, end + braces - at, value);
      at += std::strlen(value);
    } else {
      ++at;
    }
  }
  return text;
}

// A tilde or a variable survives quotes, .env files and Dockerfiles, and Python's client expands
// it.
fs::path path_variable(const char* name, const fs::path& fallback) {
  const std::string value = variable(name, fallback);
  const bool at_home = value == "~" || value.starts_with("~/");
  if (at_home && home_folder().empty()) {
    fail("there is no home folder to keep models in: set HF_HOME");
  }
  return with_variables(at_home ? home_folder().native() + value.substr(1) : value);
}

bool is_true(std::string value) {
  std::ranges::transform(value, value.begin(), [](unsigned char c) { return std::tolower(c); });
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::string find_token(const fs::path& token_file) {
  if (is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) {
    return "";
  }
  std::string token = variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN"));
  if (token.empty() && access(token_file.c_str(), R_OK) == 0) {
    token = read_file(token_file);
  }
  std::erase_if(token, [](unsigned char c) { return std::isgraph(c) == 0; });
  return token;
}

long seconds_variable(const char* name, const std::string& fallback) {
  constexpr long kDay = 24 * 60 * 60;
  const std::string value = variable(name, fallback);
  char* end = nullptr;
  const long seconds = std::strtol(value.c_str(), &end, 10);
  if (*end != '\0' || seconds < 1) {
    fail("{} must be a whole number of seconds, 1 or more, not '{}'", name, value);
  }
  return std::min(seconds, kDay);
}

}  // namespace

fs::path home_folder() {
  if (std::string home = variable("HOME"); !home.empty()) {
    return home;
  }
  const passwd* user = getpwuid(getuid());
  return user == nullptr ? "" : user->pw_dir;
}

Settings Settings::from_environment() {
  const fs::path caches = variable("XDG_CACHE_HOME", "~/.cache");
  const fs::path home = path_variable("HF_HOME", caches / "huggingface");
  std::string endpoint = variable("HF_ENDPOINT", "https://huggingface.co");
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  return {.cache = path_variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", home / "hub")),
          .endpoint = endpoint,
          .token = find_token(path_variable("HF_TOKEN_PATH", home / "token")),
          .certificates = variable("SSL_CERT_FILE"),
          .stall_seconds = seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT", "30"),
          .offline = is_true(variable("HF_HUB_OFFLINE", variable("TRANSFORMERS_OFFLINE")))};
}

}  // namespace moerun::hub
