#include "backend/tuning_file.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>
#include <system_error>

#include "base/fail.h"
#include "base/json_field.h"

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
  if (field(document, "version") != kVersion) {
    fail("{} is not a tuning file of version {}", file.string(), kVersion);
  }
  if (const Field devices = Field(document, "", file.string())["devices"];
      !devices.json().is_object()) {
    devices.must_be("an object");
  }
  return document;
}

std::optional<Crossovers> read_entry(const fs::path& file, const std::string& name) {
  const Json document = read_document(file);
  const Field entry = Field(document, "", file.string())["devices"][name];
  if (!entry) {
    return std::nullopt;
  }
  Crossovers crossovers;
  for (const CrossoverField& crossover : kCrossoverFields) {
    crossovers.*crossover.value = entry[crossover.name].integer(0, std::numeric_limits<int>::max());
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
