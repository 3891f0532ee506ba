#include "backend/tuning_file.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>
#include <system_error>

#include "base/fail.h"
#include "base/files.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;

constexpr int kVersion = 1;

bool is_there(const fs::path& file) {
  std::error_code ignored;
  return fs::exists(file, ignored);
}

// Each tier has kernels of its own, and so crossovers of its own. Several cards go by the first's.
std::string entry_name(const Device& device, Tier tier) {
  return fmt::format("{}, {}", device.cards.size() > 1 ? device.cards.front().name : device.name,
                     tier_name(tier));
}

Json read_document(const fs::path& file) {
  Json document = read_json_file(file);
  if (!document.contains("version") || document["version"] != kVersion) {
    fail("{} is not a tuning file of version {}", file.string(), kVersion);
  }
  if (!document["devices"].is_object()) {
    fail("{}: devices must be an object", file.string());
  }
  return document;
}

std::optional<Crossovers> read_entry(const fs::path& file, const std::string& name) {
  const Json devices = read_document(file).at("devices");
  const auto entry = devices.find(name);
  if (entry == devices.end()) {
    return std::nullopt;
  }
  constexpr int kLargest = std::numeric_limits<int>::max();
  Crossovers crossovers;
  for (const CrossoverField& field : kCrossoverFields) {
    const auto value = entry->find(std::string(field.name));
    if (value == entry->end() || !value->is_number_unsigned() ||
        value->get<std::uint64_t>() > kLargest) {
      fail("{}: {} of \"{}\" must be a whole number from 0 to {}, but it is {}", file.string(),
           field.name, name, kLargest, value == entry->end() ? "missing" : value->dump());
    }
    crossovers.*field.value = value->get<int>();
  }
  return crossovers;
}

// A reader sees the old text or the new, never a part.
void replace_file(const fs::path& file, const std::string& text) {
  const fs::path draft = fmt::format("{}.{}.tmp", file.string(), getpid());
  std::ofstream stream(draft, std::ios::binary);
  stream << text;
  stream.close();
  if (!stream) {
    const std::string cause = std::generic_category().message(errno);
    std::error_code ignored;
    fs::remove(draft, ignored);
    fail("cannot write {}: {}", file.string(), cause);
  }
  fs::rename(draft, file);
}

}  // namespace

fs::path tuning_file_path() {
  const auto folder_in = [](const char* variable) {
    const char* value = std::getenv(variable);
    return fs::path(value == nullptr ? "" : value);
  };
  // The XDG specification says to ignore a relative path.
  if (const fs::path folder = folder_in("XDG_CONFIG_HOME"); folder.is_absolute()) {
    return folder / "moerun/tuning.json";
  }
  const fs::path home = folder_in("HOME");
  return home.empty() ? home : home / ".config/moerun/tuning.json";
}

KernelPolicy tuned_policy(const fs::path& file, const Device& device,
                          const KernelOverrides& overrides) {
  const KernelPolicy untuned = make_policy(device.kind, device.best_tier, overrides);
  if (device.kind == DeviceKind::reference || !is_there(file)) {
    return untuned;
  }
  try {
    return make_policy(device.kind, device.best_tier, overrides,
                       read_entry(file, entry_name(device, untuned.tier)));
  } catch (const Error& error) {
    fail("{}. Run 'moerun tune' again, or delete the file", error.what());
  }
}

std::optional<fs::path> store_tuning(const fs::path& file, const Device& device,
                                     const KernelPolicy& policy) {
  const fs::path target = fs::weakly_canonical(file);  // A symbolic link stays one.
  fs::create_directories(target.parent_path());
  Json document = {{"version", kVersion}, {"devices", Json::object()}};
  std::optional<fs::path> set_aside;
  if (is_there(target)) {
    try {
      document = read_document(target);
    } catch (const Error&) {
      set_aside = target.string() + ".old";
      fs::rename(target, *set_aside);
    }
  }
  Json entry;
  for (const CrossoverField& field : kCrossoverFields) {
    entry[std::string(field.name)] = policy.*field.value;
  }
  document["devices"][entry_name(device, policy.tier)] = entry;
  replace_file(target, document.dump(2) + "\n");
  return set_aside;
}

}  // namespace moerun
