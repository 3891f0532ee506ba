#include "checkpoint/gguf/metadata.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "checkpoint/damage.h"

namespace moerun::gguf {
namespace {

enum ValueType : std::uint32_t {
  u8,
  i8,
  u16,
  i16,
  u32,
  i32,
  f32,
  boolean,
  string,
  list,
  u64,
  i64,
  f64
};

// JSON has no such numbers, and text in their place is refused wherever a number is needed.
Json finite_or_text(double value) {
  return std::isfinite(value) ? Json(value) : Json(fmt::format("{}", value));
}

Json read_value(Cursor& cursor, std::uint32_t type, std::string_view key) {
  switch (type) {
    case u8:
      return cursor.number<std::uint8_t>();
    case i8:
      return cursor.number<std::int8_t>();
    case u16:
      return cursor.number<std::uint16_t>();
    case i16:
      return cursor.number<std::int16_t>();
    case u32:
      return cursor.number<std::uint32_t>();
    case i32:
      return cursor.number<std::int32_t>();
    case u64:
      return cursor.number<std::uint64_t>();
    case i64:
      return cursor.number<std::int64_t>();
    case f32:
      return finite_or_text(cursor.number<float>());
    case f64:
      return finite_or_text(cursor.number<double>());
    case boolean:
      return cursor.number<std::uint8_t>() != 0;
    case string:
      return cursor.text();
    case list:
      fail("{}: {:.100} is a list of lists, which is not supported", cursor.file(), key);
    default:
      refuse_damaged(cursor.file(), "is damaged: {:.100} has a value of the unknown type {}", key,
                     type);
  }
}

// All items of a type but text are as long as the first.
void skip_items(Cursor& cursor, std::uint32_t type, std::int64_t count, std::string_view key) {
  if (type == string) {
    for (std::int64_t i = 0; i < count; ++i) {
      cursor.text();
    }
  } else if (const std::int64_t start = cursor.offset(); count > 0) {
    read_value(cursor, type, key);
    cursor.take((count - 1) * (cursor.offset() - start));
  }
}

}  // namespace

Cursor::Cursor(std::string file, StoredBytes bytes, std::int64_t offset)
    : file_(std::move(file)), bytes_(std::move(bytes)), offset_(offset), buffer_start_(offset) {}

std::string_view Cursor::take(std::uint64_t count) {
  if (std::cmp_greater(count, kMaxHeaderBytes - offset_)) {
    refuse_damaged(file_, "is damaged, or its header is longer than {} MB",
                   kMaxHeaderBytes / 1'000'000);
  }
  const auto wanted = static_cast<std::int64_t>(count);
  if (wanted > bytes_.size() - offset_) {
    refuse_damaged(file_, "is cut short: it ends inside its header");
  }
  if (offset_ + wanted > buffer_start_ + std::ssize(buffer_)) {
    // Reads grow, since each may be a request to the hub.
    const auto ahead = std::clamp<std::int64_t>(4 * std::ssize(buffer_), 1 << 16, 1 << 22);
    buffer_ = bytes_.text(offset_, std::min(std::max(wanted, ahead), bytes_.size() - offset_));
    buffer_start_ = offset_;
  }
  return std::string_view(buffer_).substr(std::exchange(offset_, offset_ + wanted) - buffer_start_,
                                          count);
}

std::int64_t Cursor::count(std::int64_t most, std::string_view noun) {
  const auto value = number<std::uint64_t>();
  if (std::cmp_greater(value, most)) {
    refuse_damaged(file_, "is damaged, or has more than {} {}: it claims {}", most, noun, value);
  }
  return static_cast<std::int64_t>(value);
}

Metadata::Metadata(Cursor& cursor, std::int64_t keys)
    : bytes_(cursor.bytes()), keys_(read_keys(cursor, keys), cursor.file()) {}

Json Metadata::read_keys(Cursor& cursor, std::int64_t count) {
  Json object = Json::object();
  Json::object_t::Container& members = object.get_ref<Json::object_t&>();
  members.reserve(count);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::string key(cursor.text());
    const auto [entry, is_new] = lists_.try_emplace(key);
    if (key.empty() || !is_new) {
      refuse_damaged(cursor.file(), "is damaged: it has an empty or repeated key, '{:.100}'", key);
    }
    const auto type = cursor.number<std::uint32_t>();
    if (type != list) {
      members.emplace_back(key, read_value(cursor, type, key));
      continue;
    }
    List& items = entry->second;
    items.type = cursor.number<std::uint32_t>();
    items.count = cursor.count(kMaxListItems, "items in a list");
    items.offset = cursor.offset();
    skip_items(cursor, items.type, items.count, key);
    members.emplace_back(key, Json::array({"..."}));
  }
  return object;
}

bool Metadata::has_key_under(std::string_view prefix) const {
  const auto first = lists_.lower_bound(prefix);
  return first != lists_.end() && first->first.starts_with(prefix);
}

std::vector<std::string> Metadata::strings(std::string_view key) const {
  const auto found = lists_.find(key);
  if (found == lists_.end() || found->second.count == 0) {
    return {};
  }
  if (found->second.type != string) {
    keys_.reject(key, "it must be a list of strings");
  }
  Cursor cursor(keys_.file(), bytes_, found->second.offset);
  std::vector<std::string> items(found->second.count);
  for (std::string& item : items) {
    item = cursor.text();
  }
  return items;
}

std::vector<std::int64_t> Metadata::integers(std::string_view key) const {
  const auto found = lists_.find(key);
  if (found == lists_.end() || found->second.count < 0) {
    return {};
  }
  Cursor cursor(keys_.file(), bytes_, found->second.offset);
  std::vector<std::int64_t> items(found->second.count);
  for (std::int64_t& item : items) {
    const Json value = read_value(cursor, found->second.type, key);
    if (!value.is_number_integer()) {
      keys_.reject(key, "it must be a list of whole numbers");
    }
    item = value.get<std::int64_t>();
  }
  return items;
}

std::vector<double> Metadata::numbers(std::string_view key) const {
  const auto found = lists_.find(key);
  if (found == lists_.end()) {
    return {};
  }
  if (found->second.count < 0) {
    return {keys_.get<double>(key)};
  }
  Cursor cursor(keys_.file(), bytes_, found->second.offset);
  std::vector<double> items(found->second.count);
  for (double& item : items) {
    const Json value = read_value(cursor, found->second.type, key);
    if (value.is_string()) {
      keys_.reject(key, "it must be a list of finite numbers");
    }
    item = value.is_boolean() ? static_cast<double>(value.get<bool>()) : value.get<double>();
  }
  return items;
}

}  // namespace moerun::gguf
