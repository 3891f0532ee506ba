#include "checkpoint/checkpoint.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "checkpoint/gguf/documents.h"
#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/names.h"

namespace moerun {

namespace fs = std::filesystem;

Checkpoint::Checkpoint(const fs::path& path) : path_(path) {
  if (const std::optional<fs::path> file = gguf::find_file(path)) {
    *this = Checkpoint(gguf::File::open(*file, StoredBytes::of_file));
    name_ = gguf::model_name(path, *file);
  } else if (!path.empty()) {
    name_ = folder_name(path);
  }
}

Checkpoint::Checkpoint(gguf::File file)
    : path_(file.name()),
      name_(file.name()),
      gguf_(std::make_shared<const gguf::File>(std::move(file))) {}

std::optional<fs::path> Checkpoint::file(const std::string& name) const {
  std::error_code ignored;
  if (empty() || gguf_ || !fs::exists(fs::symlink_status(path_ / name, ignored))) {
    return std::nullopt;
  }
  return path_ / name;
}

Json Checkpoint::document(const std::string& name) const {
  if (gguf_) {
    return gguf::document(*gguf_, name);
  }
  const std::optional<fs::path> path = file(name);
  Json object = path ? read_json_file(*path) : Json::object();
  if (!object.is_object()) {
    fail("{} is not a JSON object", place_of(name));
  }
  return object;
}

std::string Checkpoint::place_of(const std::string& name) const {
  return gguf_ ? path_ : path_ / name;
}

std::string folder_name(const fs::path& folder) {
  return (fs::absolute(folder) / "").lexically_normal().parent_path().filename();
}

}  // namespace moerun
