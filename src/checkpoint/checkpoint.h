#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "base/files.h"

namespace moerun {

namespace gguf {
struct File;
}  // namespace gguf

// Where a model's config, weights, tokenizer, template and generation settings are: a folder of
// files, or a GGUF model. Cheap to copy.
class Checkpoint {
 public:
  // A synthetic model's, which has nothing.
  Checkpoint() = default;

  // A folder, or whatever gguf::find_file knows. Reads the headers of a GGUF model, and throws an
  // Error if they are damaged.
  Checkpoint(const std::filesystem::path& path);
  Checkpoint(const char* path) : Checkpoint(std::filesystem::path(path)) {}
  explicit Checkpoint(gguf::File file);

  [[nodiscard]] bool empty() const { return path_.empty(); }

  // The folder, or the GGUF model's first file.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const std::string& name() const { return name_; }  // For reports.

  // Null for a folder.
  [[nodiscard]] const gguf::File* gguf() const { return gguf_.get(); }

  // One of a folder's files, if it is there. A broken link counts, so that an unfinished download
  // is reported and not passed over.
  [[nodiscard]] std::optional<std::filesystem::path> file(const std::string& name) const;

  // The object in one of a folder's JSON files, or what a GGUF model has in its place. It is empty
  // if there is neither.
  [[nodiscard]] Json document(const std::string& name) const;

  // What messages call that file.
  [[nodiscard]] std::string place_of(const std::string& name) const;

 private:
  std::filesystem::path path_;
  std::string name_;
  std::shared_ptr<const gguf::File> gguf_;
};

// The last part of the path as the user would name it, also for "." and "model/".
std::string folder_name(const std::filesystem::path& folder);

}  // namespace moerun
