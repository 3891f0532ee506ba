#include "checkpoint/weight_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <system_error>

#include "base/fail.h"
#include "base/files.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".safetensors";

// Only the name is judged: the hub cache's files are links that do lead out of the folder.
std::string checked_name(const Json& value, const fs::path& index_path) {
  const fs::path file =
      fs::path(value.is_string() ? value.get<std::string>() : "").lexically_normal();
  if (!file.has_filename() || file.is_absolute() || *file.begin() == "..") {
    fail("{} names {}, which is not a file in the model's folder", index_path.string(),
         value.dump());
  }
  return file;
}

WeightFiles indexed_files(const fs::path& index_path) {
  const Json index = read_json_file(index_path);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty()) {
    fail("{} has no weight_map. Download it again", index_path.string());
  }
  WeightFiles files;
  for (const auto& [tensor, value] : map->get_ref<const Json::object_t&>()) {
    const std::string& name = *files.names.insert(checked_name(value, index_path)).first;
    files.places.emplace_back(tensor, name);
  }
  return files;
}

// A shard's name tells how many there are, so a gap can be named without an index. Numbering starts
// at 1, except in gpt-oss, where it starts at 0 and ends at the same number.
void add_neighbouring_shards(const std::string& name, FileNames& names) {
  if (const std::optional<ShardName> shard = shard_of(name, kExtension)) {
    for (const int number : {shard->number - 1, shard->number + 1}) {
      if (number >= 1 && number <= shard->count) {
        names.insert(shard->sibling(number));
      }
    }
  }
}

FileNames unindexed_files(const FileNames& present) {
  FileNames names;
  for (const std::string& name : present) {
    if (name.starts_with("model") && name.ends_with(kExtension) && name.find('/') == name.npos) {
      names.insert(name);
      add_neighbouring_shards(name, names);
    }
  }
  return names;
}

bool has_safetensors(const FileNames& present) {
  return std::ranges::any_of(present, [](const auto& name) { return name.ends_with(kExtension); });
}

}  // namespace

FileNames names_in(const fs::path& folder) {
  FileNames names;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    names.insert(entry.path().filename());
  }
  if (error) {
    fail("cannot read {}: {}", folder.string(), error.message());
  }
  return names;
}

std::string ShardName::sibling(int other_number) const {
  return fmt::format("{}{:05}-of-{:05}{}", stem, other_number, count, extension);
}

std::optional<ShardName> shard_of(const std::string& name, std::string_view extension) {
  const std::string ending = fmt::format("00000-of-00000{}", extension);
  const auto fits = [](char found, char pattern) {
    return pattern == '0' ? found >= '0' && found <= '9' : found == pattern;
  };
  const std::size_t start = name.size() - std::min(name.size(), ending.size());
  if (!std::ranges::equal(name.substr(start), ending, fits)) {
    return std::nullopt;
  }
  return ShardName{name.substr(0, start), std::stoi(name.substr(start)),
                   std::stoi(name.substr(name.rfind('-') + 1)), std::string(extension)};
}

bool is_safetensors_model(const FileNames& present) {
  return has_safetensors(present) && present.contains("config.json");
}

void refuse_other_formats(const FileNames& present, const fs::path& model) {
  if (has_safetensors(present)) {
    return;
  }
  for (const std::string& name : present) {
    if (name.ends_with(".pth") || name.ends_with(".pt") ||
        (name.starts_with("pytorch_model") && name.ends_with(".bin"))) {
      fail(
          "{} is PyTorch's format, and moerun needs safetensors weights. Save the model again "
          "with transformers' save_pretrained",
          (model / name).string());
    }
  }
}

// As in transformers, a single file wins over an index, which conversions often leave stale.
bool needs_index(const FileNames& present) {
  return present.contains(kWeightIndex) && !present.contains(kSingleWeights);
}

WeightFiles choose_weight_files(const FileNames& present, const fs::path& folder) {
  FileNames shards = unindexed_files(present);
  if (needs_index(present)) {
    WeightFiles indexed = indexed_files(folder / kWeightIndex);
    const auto may_be_here = [&](const std::string& name) {
      return present.contains(name) || name.find('/') != name.npos;
    };
    // mlx-lm reads no index, so a conversion may ship its source's beside shards of its own.
    if (shards.empty() || std::ranges::any_of(indexed.names, may_be_here)) {
      return indexed;
    }
  }
  if (shards.empty() || shards.contains(kSingleWeights)) {
    return {{kSingleWeights}};
  }
  return {std::move(shards)};
}

}  // namespace moerun
