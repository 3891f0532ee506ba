#pragma once

#include <string_view>

#include "base/fail.h"

namespace moerun {

// A clone made without Git LFS has a few lines of text in place of each large file.
inline void refuse_lfs_pointer(std::string_view bytes, std::string_view file) {
  if (bytes.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the file itself: run `git lfs pull` there", file);
  }
}

}  // namespace moerun
