#include "checkpoint/stored_bytes.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "base/fail.h"
#include "base/interruption.h"
#include "checkpoint/damage.h"

namespace moerun {
namespace {

void require_within(std::int64_t offset, std::int64_t count, std::int64_t size) {
  if (offset < 0 || count < 0 || count > size - offset) {
    throw std::out_of_range("a range lies outside its stored bytes");
  }
}

}  // namespace

struct StoredBytes::Source {
  Source() = default;
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  ~Source() {
    if (descriptor >= 0) {
      close(descriptor);
    }
  }

  [[noreturn]] void refuse(int reason) const {
    fail("cannot read {}: {}", file, std::generic_category().message(reason));
  }

  std::string file;
  int descriptor = -1;
  std::string memory;  // Where there is no descriptor.
};

StoredBytes StoredBytes::of_file(const std::filesystem::path& path) {
  auto source = std::make_shared<Source>();
  source->file = path.string();
  std::error_code error;
  StoredBytes bytes;
  bytes.size_ = static_cast<std::int64_t>(std::filesystem::file_size(path, error));
  if (error == std::errc::no_such_file_or_directory) {
    refuse_damaged(source->file, "is missing");
  }
  if (error) {
    source->refuse(error.value());
  }
  source->descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (source->descriptor < 0) {
    source->refuse(errno);
  }
  bytes.source_ = std::move(source);
  return bytes;
}

StoredBytes StoredBytes::of_memory(std::string bytes) {
  auto source = std::make_shared<Source>();
  source->memory = std::move(bytes);
  StoredBytes whole;
  whole.size_ = std::ssize(source->memory);
  whole.source_ = std::move(source);
  return whole;
}

StoredBytes StoredBytes::part(std::int64_t offset, std::int64_t count) const {
  require_within(offset, count, size_);
  StoredBytes bytes = *this;
  bytes.start_ += offset;
  bytes.size_ = count;
  return bytes;
}

void StoredBytes::read(std::int64_t offset, std::int64_t count, void* out) const {
  require_within(offset, count, size_);
  check_interruption();
  if (count > 0 && source_->descriptor < 0) {
    std::memcpy(out, &source_->memory[start_ + offset], count);
    return;
  }
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t got = pread(source_->descriptor, static_cast<char*>(out) + done,
                                   count - done, start_ + offset + done);
    if (got == 0) {
      fail("{} was cut while it was being read. Run the command again when it is whole",
           source_->file);
    }
    if (got < 0 && errno != EINTR) {
      source_->refuse(errno);
    }
    done += std::max<std::int64_t>(got, 0);
  }
}

std::string StoredBytes::text(std::int64_t offset, std::int64_t count) const {
  std::string bytes(count, '\0');
  read(offset, count, bytes.data());
  return bytes;
}

std::string StoredBytes::head(std::int64_t most) const {
  return text(0, std::min(most, size_));
}

}  // namespace moerun
