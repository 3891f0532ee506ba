#include "checkpoint/output_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

#include "base/fail.h"
#include "base/interruption.h"

namespace moerun {

OutputFile::OutputFile(std::filesystem::path path, IfExists if_exists)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(),
                       O_RDWR | O_CREAT | O_CLOEXEC | (if_exists == IfExists::fail ? O_EXCL : 0),
                       0666)) {
  check(descriptor_, "write");
  // A program that embeds us may have closed a standard stream, whose text would then land here.
  if (const int low = descriptor_; low <= STDERR_FILENO) {
    descriptor_ = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(low);
    check(descriptor_, "write");
  }
}

OutputFile::~OutputFile() {
  close(descriptor_);
}

void OutputFile::write_at(std::int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const std::int64_t written =
        check(pwrite(descriptor_, bytes.data(), bytes.size(), offset), "write");
    bytes.remove_prefix(written);
    offset += written;
  }
}

void OutputFile::sync() const {
  check(fsync(descriptor_), "write");
}

void OutputFile::read_all(const std::function<void(std::string_view)>& sink) const {
  std::vector<char> buffer(1 << 20);
  while (const std::size_t size = check(read(descriptor_, buffer.data(), buffer.size()), "read")) {
    check_interruption();
    sink({buffer.data(), size});
  }
}

bool OutputFile::try_lock() const {
  return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

std::int64_t OutputFile::check(std::int64_t result, std::string_view action) const {
  if (result < 0) {
    const int reason = errno;
    const bool full = reason == ENOSPC || reason == EDQUOT || reason == EFBIG;
    fail("cannot {} {}: {}{}", action, path_.string(), std::generic_category().message(reason),
         full ? ". Make room, and run the command again" : "");
  }
  return result;
}

void write_new_file(const std::filesystem::path& path, std::string_view bytes) {
  const OutputFile file(path, IfExists::fail);
  file.write_at(0, bytes);
  file.sync();
}

}  // namespace moerun
