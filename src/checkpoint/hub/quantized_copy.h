// The weights that `moerun pull --quantize` stores.
//
// They lie in the model's folder of the cache, where Python's client passes them over but deletes
// them with the model. A copy is named by a digest of the files that it was made from, so it is
// never taken for that of other weights.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace moerun::hub {

// The folder, if `model` is an id whose cached files have a copy in that format. It asks no hub.
std::optional<std::filesystem::path> find_quantized_copy(const std::string& model,
                                                         const std::string& format);

// Makes the folder that it is given, whole or not at all.
using CopyWriter = std::function<void(const std::filesystem::path& folder)>;

// Has the copy of a snapshot written, unless there is one, and returns its folder. Copies of other
// files in that format, and what a killed run left, are deleted.
std::filesystem::path store_quantized_copy(const std::string& model,
                                           const std::filesystem::path& snapshot,
                                           const std::string& format, const CopyWriter& write);

}  // namespace moerun::hub
