#include "checkpoint/new_folder.h"

#include <system_error>
#include <utility>

#include "base/fail.h"
#include "base/size_text.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;

fs::path without_last_slash(const fs::path& folder) {
  return folder.has_filename() ? folder : folder.parent_path();
}

}  // namespace

void NewFolder::require_absent(const fs::path& target) {
  if (target.empty()) {
    fail("the name of the output folder is empty");
  }
  std::error_code ignored;
  if (fs::exists(fs::symlink_status(without_last_slash(target), ignored))) {
    fail("{} exists already: name a new folder", target.string());
  }
}

NewFolder::NewFolder(const fs::path& target, std::int64_t bytes)
    : target_(without_last_slash(target)) {
  require_absent(target);
  std::error_code error;
  int attempt = 0;
  do {
    partial_ = fmt::format("{}.partial-{}", target_.string(), ++attempt);
  } while (!fs::create_directories(partial_, error) && !error);
  if (error) {
    fail("cannot create {}: {}", partial_.string(), error.message());
  }
  // Some network file systems give no sizes.
  const fs::space_info disk = fs::space(partial_, error);
  if (disk.capacity > 0 && std::cmp_less(disk.available, bytes)) {
    fs::remove(partial_, error);
    fail("{} needs {}, but its disk has {} free", target.string(), size_text(bytes),
         size_text(static_cast<std::int64_t>(disk.available)));
  }
}

NewFolder::~NewFolder() {
  if (!partial_.empty()) {
    std::error_code ignored;
    fs::remove_all(partial_, ignored);
  }
}

void NewFolder::finish() {
  // If the target has appeared meanwhile, this fails unless it is an empty folder.
  std::error_code error;
  fs::rename(partial_, target_, error);
  if (error) {
    fail("cannot create {}: {}", target_.string(), error.message());
  }
  partial_.clear();
}

}  // namespace moerun
