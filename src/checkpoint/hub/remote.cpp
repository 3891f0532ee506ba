#include "checkpoint/hub/remote.h"

#include <algorithm>
#include <cctype>
#include <chrono>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "base/interruption.h"
#include "base/json_field.h"
#include "base/json_limits.h"
#include "base/parse_number.h"

namespace moerun::hub {
namespace {

constexpr int kListingAttempts = 3;
constexpr int kFileAttempts = 7;  // In a row with no byte gained: half a minute of pauses.
constexpr std::chrono::milliseconds kFirstPause(500);
constexpr int kMaxPages = 100;
constexpr std::chrono::seconds kLongestAskedPause(600);  // The hub's windows last five minutes.

std::string checked_digest(const Field& value) {
  const std::string& digest = value.text();
  if ((digest.size() != kSha1Digits && digest.size() != kSha256Digits) ||
      digest.find_first_not_of("0123456789abcdef") != digest.npos) {
    fail("{} gives {} where a hash should be", value.file(), value.json().dump());
  }
  return digest;
}

std::string header(const Reply& reply, const std::string& name) {
  const auto found = reply.headers.find(name);
  return found == reply.headers.end() ? "" : found->second;
}

// As "HTTP 403", with the hub's reason if it gave one.
std::string status_text(const Reply& reply) {
  std::string reason = header(reply, "x-error-message");
  std::erase_if(reason, [](unsigned char c) { return std::isprint(c) == 0; });
  return fmt::format("HTTP {}{}{:.300}", reply.status, reason.empty() ? "" : ": ", reason);
}

// How long the hub wants to be left alone, or zero. A used-up quota is `"api";r=0;t=SECONDS`.
std::chrono::seconds asked_pause(const Reply& reply) {
  constexpr std::string_view kUsedUp = ";r=0;t=";
  std::string quota = header(reply, "ratelimit");
  std::erase(quota, ' ');
  const std::size_t at = quota.find(kUsedUp);
  const std::string seconds = reply.status == 429 && at != quota.npos
                                  ? quota.substr(at + kUsedUp.size())
                                  : header(reply, "retry-after");
  return std::chrono::seconds(parse_number<unsigned>(seconds).value_or(0));
}

// Takes the query alone from `<URL?query>; rel="next"`, so that a link cannot lead to another host.
std::string next_query(const std::string& link) {
  const std::size_t end = link.find(">; rel=\"next\"");
  const std::size_t start = link.rfind('?', end);
  return end == link.npos || start == link.npos ? "" : link.substr(start, end - start);
}

}  // namespace

Remote::Remote(const Settings& settings, std::string id)
    : settings_(settings), http_(settings), id_(std::move(id)) {}

std::string Remote::head(int attempts) {
  const std::string url = fmt::format("{}/api/models/{}/revision/main", settings_.endpoint, id_);
  const Json model = parse_json(get_page(url, attempts).body, url);
  return checked_digest(Field(model, "", url)["sha"]);
}

std::map<std::string, RemoteFile> Remote::list(const std::string& commit) {
  const std::string url = fmt::format("{}/api/models/{}/tree/{}", settings_.endpoint, id_, commit);
  std::map<std::string, RemoteFile> files;
  const auto add = [&](const Field& entry) {
    constexpr double kMostBytes = 0x1p63;  // Past 2^53 it is rounded, and no disk holds it.
    const bool lfs = static_cast<bool>(entry["lfs"]);
    const Field digest = (lfs ? entry["lfs"] : entry)["oid"];
    if (digest.text().starts_with('*')) {
      refuse_gated();  // The hub masks the hashes of files that it would not serve.
    }
    const std::string& name = entry["path"].text();
    files[name] = {.name = name,
                   .size = static_cast<std::uint64_t>(entry["size"].number(0, kMostBytes)),
                   .digest = checked_digest(digest),
                   .lfs = lfs};
  };
  Page page{.body = "", .next_query = "?recursive=true"};
  for (int pages = 0; pages < kMaxPages; ++pages) {
    page = get_page(url + page.next_query, kListingAttempts);
    const Json entries = parse_json(page.body, url);
    for (const Field& entry : Field(entries, "", url).required().items()) {
      if (entry["type"].text() == "file") {
        add(entry);
      }
    }
    if (page.next_query.empty()) {
      return files;
    }
  }
  fail("{} goes on for more than {} pages", url, kMaxPages);
}

void Remote::read(const std::string& commit, const RemoteFile& file, std::uint64_t offset,
                  const ByteSink& sink) {
  const std::string url =
      fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, id_, commit, file.name);
  for (int failures = 0; offset < file.size;) {
    const std::uint64_t start = offset;
    Reply reply = get(url, start, [&](std::string_view bytes) {
      if (bytes.size() > file.size - offset) {
        fail("{} is longer than the {} bytes that the hub lists", url, file.size);
      }
      sink(bytes);
      offset += bytes.size();
    });
    if (offset < file.size) {
      if (reply.accepted() && reply.fault.empty()) {
        reply.fault = "the file ended early";
      }
      failures = offset > start ? 1 : failures + 1;
      prepare_retry(reply, url, failures, kFileAttempts);
    }
  }
}

StoredBytes Remote::peek(const std::string& commit, const RemoteFile& file) {
  struct Enough : std::exception {};
  const auto reader = [=, this](std::int64_t offset, std::int64_t count, char* out) {
    try {
      read(commit, file, offset, [&](std::string_view bytes) {
        const auto copied = static_cast<std::int64_t>(bytes.copy(out, count));
        out += copied;
        count -= copied;
        if (count == 0) {
          throw Enough();
        }
      });
    } catch (const Enough&) {
      return;
    }
  };
  return StoredBytes::of_reader(static_cast<std::int64_t>(file.size), reader);
}

// A login expires, and the hub then refuses it even for a model that anyone may read.
Reply Remote::get(const std::string& url, std::uint64_t offset, const ByteSink& sink) {
  Reply reply = http_.get(url, offset, sink);
  if (reply.status != 401 || token().empty()) {
    return reply;
  }
  Settings anonymous = settings_;
  anonymous.token.clear();
  Http without_token(anonymous);
  reply = without_token.get(url, offset, sink);
  if (reply.accepted()) {
    fmt::print(stderr,
               "warning: the hub refuses your token, so {} is fetched without it. To renew it, run "
               "`hf auth login` or change HF_TOKEN\n",
               id_);
    settings_ = std::move(anonymous);
    http_ = std::move(without_token);
  }
  return reply;
}

Remote::Page Remote::get_page(const std::string& url, int attempts) {
  for (int failures = 1;; ++failures) {
    std::string body;
    const Reply reply = get(url, 0, [&](std::string_view bytes) {
      body += bytes;
      if (body.size() > kMaxJsonBytes) {
        fail("{} is too long for a listing", url);
      }
    });
    if (reply.accepted() && reply.fault.empty()) {
      return {.body = std::move(body), .next_query = next_query(header(reply, "link"))};
    }
    prepare_retry(reply, url, failures, attempts);
  }
}

// Pauses before the next attempt, or throws if there should be none.
void Remote::prepare_retry(const Reply& reply, const std::string& url, int failures,
                           int attempts) const {
  const long status = reply.status;
  const std::string code = header(reply, "x-error-code");
  if (code == "GatedRepo") {
    refuse_gated();
  }
  // To hide private models, the hub answers an unknown id as it answers a missing token.
  if (status == 401 || status == 403 || (status == 404 && code != "EntryNotFound")) {
    fail("the hub has no such model, or keeps it private ({} from {}). Check the spelling; {}",
         status_text(reply), url,
         !token().empty() ? "also check that your token is valid and may read it"
                          : "for a private model, set HF_TOKEN");
  }
  const bool passing = !reply.fault.empty() || status == 408 || status == 429 || status >= 500;
  const std::chrono::seconds asked = asked_pause(reply);
  if (!passing || failures >= attempts || asked > kLongestAskedPause) {
    fail("cannot get {}: {}", url, reply.fault.empty() ? status_text(reply) : reply.fault);
  }
  if (asked.count() > 0) {
    fmt::print(stderr, "Waiting {} s, as the hub asks\n", asked.count());
  }
  pause_for(asked + kFirstPause * (1 << (failures - 1)));
}

void Remote::refuse_gated() const {
  fail("the model is gated. Ask for access at {}/{}, and set HF_TOKEN to a token of that account",
       settings_.endpoint, id_);
}

}  // namespace moerun::hub
