// The name of a model on the hub, and which of its files the cache has.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/weight_files.h"

namespace moerun::hub {

constexpr const char* kConfig = "config.json";
constexpr const char* kTokenizer = "tokenizer.json";

// The tokenizer comes last, so that a snapshot which has it has the optional files too.
inline constexpr std::array kTextFiles = {
    kConfig,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    kTokenizer,
};

// Whether the name is safe as one part of a path and of a URL.
bool is_plain_name(std::string_view name);

struct HubName {
  std::string id;
  std::string tag;  // Empty if there is none.
};

// Of OWNER/NAME or OWNER/NAME:TAG.
std::optional<HubName> hub_name(const std::string& model);

// The paths of all that a folder holds at any depth, relative to it. None if it cannot be read.
FileNames names_below(const std::filesystem::path& folder);

// The first part of a GGUF model that is whole in any snapshot.
std::optional<std::filesystem::path> cached_gguf(const Cache& cache, const std::string& tag);

// The snapshot of the main branch, if it holds what is asked for.
std::optional<std::filesystem::path> cached_snapshot(const Cache& cache, ModelFiles files);

}  // namespace moerun::hub
