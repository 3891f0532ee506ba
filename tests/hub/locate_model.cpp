// Prints the folder that locate_model finds, so that tests need no real model to download.

#include <cstdio>
#include <string_view>

#include "base/error.h"
#include "checkpoint/hub/hub.h"

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("usage: locate_model MODEL text|all\n", stderr);
    return 2;
  }
  const bool text = std::string_view(argv[2]) == "text";
  try {
    const auto files = text ? moerun::ModelFiles::text : moerun::ModelFiles::all;
    std::puts(moerun::locate_model(argv[1], files).c_str());
    return 0;
  } catch (const moerun::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
