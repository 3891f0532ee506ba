#pragma once

#include <filesystem>
#include <string>

namespace moerun::hub {

// What the environment says about the hub, read as Python's client reads it.
struct Settings {
  static Settings from_environment();

  std::filesystem::path cache;
  std::string endpoint;      // With no slash at the end.
  std::string token;         // Empty if there is none.
  std::string certificates;  // A bundle that replaces the system's, or empty.
  long stall_seconds = 0;    // How long a connection may stay silent.
  bool offline = false;
};

// Empty if the user has none.
std::filesystem::path home_folder();

}  // namespace moerun::hub
