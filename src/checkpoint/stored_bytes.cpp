#include "checkpoint/stored_bytes.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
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

[[noreturn]] void refuse(const std::string& file, int reason) {
  fail("cannot read {}: {}", file, std::generic_category().message(reason));
}

class InputFile {
 public:
  explicit InputFile(std::string name)
      : name_(std::move(name)), descriptor_(open(name_.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (descriptor_ < 0) {
      refuse(name_, errno);
    }
  }
  ~InputFile() { close(descriptor_); }
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  void read(std::int64_t offset, std::int64_t count, char* out) const {
    for (std::int64_t done = 0; done < count;) {
      const std::int64_t got = pread(descriptor_, out + done, count - done, offset + done);
      if (got == 0) {
        fail("{} was cut while it was being read. Run the command again when it is whole", name_);
      }
      if (got < 0 && errno != EINTR) {
        refuse(name_, errno);
      }
      done += std::max<std::int64_t>(got, 0);
    }
  }

 private:
  std::string name_;
  int descriptor_;
};

}  // namespace

StoredBytes StoredBytes::of_file(const std::filesystem::path& path) {
  std::error_code error;
  const auto size = static_cast<std::int64_t>(std::filesystem::file_size(path, error));
  if (error == std::errc::no_such_file_or_directory) {
    refuse_damaged(path, "is missing");
  }
  if (error) {
    refuse(path, error.value());
  }
  return of_reader(size, std::bind_front(&InputFile::read, std::make_shared<InputFile>(path)));
}

StoredBytes StoredBytes::of_memory(std::string bytes) {
  const std::int64_t size = std::ssize(bytes);
  return of_reader(size, [all = std::move(bytes)](std::int64_t offset, std::int64_t count,
                                                  char* out) { all.copy(out, count, offset); });
}

StoredBytes StoredBytes::of_reader(std::int64_t size, Reader reader) {
  StoredBytes whole;
  whole.reader_ = std::make_shared<const Reader>(std::move(reader));
  whole.size_ = size;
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
  if (count > 0) {
    (*reader_)(start_ + offset, count, static_cast<char*>(out));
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
