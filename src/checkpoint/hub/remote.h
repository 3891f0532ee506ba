#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "checkpoint/hub/http.h"
#include "checkpoint/hub/settings.h"
#include "checkpoint/stored_bytes.h"

namespace moerun::hub {

constexpr std::size_t kSha1Digits = 40;
constexpr std::size_t kSha256Digits = 64;

struct RemoteFile {
  std::string name;
  std::uint64_t size = 0;
  std::string digest;  // Checked to be hexadecimal, since it names the file in the cache.
  bool lfs = false;    // Whether `digest` is of the bytes alone, or else of a git blob.
};

// A model's repository on the hub. Requests are tried again when the network or the server falters.
class Remote {
 public:
  Remote(const Settings& settings, std::string id);

  // The commit at the head of the main branch, checked to be hexadecimal.
  std::string head(int attempts);

  // All files, by their path in the repository. Nothing has checked that a path is a safe one.
  std::map<std::string, RemoteFile> list(const std::string& commit);

  // Gives `sink` the file's bytes from `offset` to its listed size, each once and in order.
  void read(const std::string& commit, const RemoteFile& file, std::uint64_t offset,
            const ByteSink& sink);

  // The same bytes, fetched as they are read and not kept. This must outlive them.
  StoredBytes peek(const std::string& commit, const RemoteFile& file);

  [[nodiscard]] const std::string& token() const { return settings_.token; }

 private:
  struct Page {
    std::string body;
    std::string next_query;  // Empty on the last page.
  };
  Reply get(const std::string& url, std::uint64_t offset, const ByteSink& sink);
  Page get_page(const std::string& url, int attempts);
  void prepare_retry(const Reply& reply, const std::string& url, int failures, int attempts) const;
  [[noreturn]] void refuse_gated() const;

  Settings settings_;  // Without the token, once the hub has refused that.
  Http http_;
  std::string id_;
};

}  // namespace moerun::hub
