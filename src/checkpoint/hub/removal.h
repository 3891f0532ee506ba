// Deletes a model from the hub's cache.
//
// What is to go is first renamed into a bin, so a process that is killed leaves the model whole or
// absent. A process that runs the model has its files open, and is not disturbed.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/hub/cache.h"

namespace moerun::hub {

class Removal {
 public:
  // Of all that the cache has of OWNER/NAME, of the GGUF model of OWNER/NAME:TAG, or, with a
  // `format`, of that quantized copy. Throws an Error if the cache has no such thing.
  Removal(const std::string& model, const std::string& format);

  [[nodiscard]] const std::string& description() const { return description_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  // Throws an Error, with nothing deleted, if another process is writing the model.
  void carry_out() const;

 private:
  void choose_gguf(const std::string& tag);
  void remove_links(const std::filesystem::path& bin) const;

  std::filesystem::path root_;
  Cache cache_;
  std::string description_;
  std::int64_t bytes_ = 0;
  std::filesystem::path folder_;              // To go whole, or else
  std::vector<std::filesystem::path> links_;  // these, with the blobs that no others lead to.
};

// Deletes what killed removals have left in the bin.
void finish_removals();

}  // namespace moerun::hub
