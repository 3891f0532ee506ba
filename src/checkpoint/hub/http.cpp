#include "checkpoint/hub/http.h"

#include <curl/curl.h>
#include <dlfcn.h>

#include <algorithm>
#include <cctype>
#include <exception>

#include "base/fail.h"
#include "base/interruption.h"

namespace moerun::hub {
namespace {

constexpr long kPartialContent = 206;

class Libcurl {
  static void* open() {
    void* library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) {
      fail("downloads need libcurl, so install your system's curl package ({})", dlerror());
    }
    return library;
  }

  template <class Function>
  Function* find(const char* name) const {
    void* symbol = dlsym(library_, name);
    if (symbol == nullptr) {
      fail("libcurl.so.4 lacks {}", name);
    }
    return reinterpret_cast<Function*>(symbol);
  }

  void* library_ = open();

 public:
  decltype(curl_easy_init)* init = find<decltype(curl_easy_init)>("curl_easy_init");
  decltype(curl_easy_cleanup)* cleanup = find<decltype(curl_easy_cleanup)>("curl_easy_cleanup");
  decltype(curl_easy_setopt)* set = find<decltype(curl_easy_setopt)>("curl_easy_setopt");
  decltype(curl_easy_getinfo)* info = find<decltype(curl_easy_getinfo)>("curl_easy_getinfo");
  decltype(curl_easy_perform)* perform = find<decltype(curl_easy_perform)>("curl_easy_perform");
  decltype(curl_easy_strerror)* explain = find<decltype(curl_easy_strerror)>("curl_easy_strerror");
};

const Libcurl& curl() {
  static const Libcurl library;
  return library;
}

// The state of one request, which libcurl's callbacks share.
struct Transfer {
  CURL* handle;
  const ByteSink& sink;
  std::uint64_t unwanted;  // Bytes to drop if the server ignores the range and sends the whole.
  Reply reply{};
  std::exception_ptr thrown{};  // An exception must not cross libcurl's C frames.

  void read_status() { curl().info(handle, CURLINFO_RESPONSE_CODE, &reply.status); }
};

std::size_t on_header(char* data, std::size_t /*one*/, std::size_t size, Transfer* transfer) {
  const std::string_view line(data, size);
  const std::size_t colon = line.find(':');
  if (colon != std::string_view::npos) {
    std::string name(line.substr(0, colon));
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
    std::string value(line.substr(colon + 1));
    value.erase(value.find_last_not_of(" \r\n") + 1);
    value.erase(0, value.find_first_not_of(' '));
    transfer->reply.headers[name] = value;
  }
  return size;
}

std::size_t on_body(char* data, std::size_t /*one*/, std::size_t size, Transfer* transfer) {
  transfer->read_status();
  if (!transfer->reply.accepted()) {
    return size;
  }
  std::string_view bytes(data, size);
  if (transfer->reply.status != kPartialContent) {
    const std::uint64_t dropped = std::min<std::uint64_t>(transfer->unwanted, size);
    bytes.remove_prefix(dropped);
    transfer->unwanted -= dropped;
  }
  try {
    transfer->sink(bytes);
    return size;
  } catch (...) {
    transfer->thrown = std::current_exception();
    return 0;
  }
}

// libcurl calls it about once a second even when nothing arrives.
int on_progress(Transfer* transfer, curl_off_t /*expected*/, curl_off_t /*received*/,
                curl_off_t /*to_send*/, curl_off_t /*sent*/) {
  try {
    check_interruption();
    return 0;
  } catch (...) {
    transfer->thrown = std::current_exception();
    return 1;
  }
}

}  // namespace

Http::Http(const Settings& settings) : handle_(curl().init(), curl().cleanup) {
  if (!handle_) {
    fail("libcurl could not start");
  }
  const auto set = [this](CURLoption option, auto value) {
    curl().set(handle_.get(), option, value);
  };
  set(CURLOPT_USERAGENT, "moerun");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_MAXREDIRS, 10L);
  set(CURLOPT_BUFFERSIZE, long{CURL_MAX_READ_SIZE});
  set(CURLOPT_CONNECTTIMEOUT, settings.stall_seconds);
  set(CURLOPT_LOW_SPEED_TIME, settings.stall_seconds);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_HEADERFUNCTION, &on_header);
  set(CURLOPT_WRITEFUNCTION, &on_body);
  set(CURLOPT_XFERINFOFUNCTION, &on_progress);
  set(CURLOPT_NOPROGRESS, 0L);
  if (!settings.certificates.empty()) {
    set(CURLOPT_CAINFO, settings.certificates.c_str());
  }
  if (!settings.token.empty()) {
    // libcurl drops credentials that are given this way when a redirect leaves the first host.
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, settings.token.c_str());
  }
}

Reply Http::get(const std::string& url, std::uint64_t offset, const ByteSink& sink) {
  CURL* handle = handle_.get();
  Transfer transfer{.handle = handle, .sink = sink, .unwanted = offset};
  const std::string range = fmt::format("{}-", offset);
  curl().set(handle, CURLOPT_URL, url.c_str());
  curl().set(handle, CURLOPT_RANGE, offset > 0 ? range.c_str() : nullptr);
  curl().set(handle, CURLOPT_HEADERDATA, &transfer);
  curl().set(handle, CURLOPT_WRITEDATA, &transfer);
  curl().set(handle, CURLOPT_XFERINFODATA, &transfer);
  const CURLcode result = curl().perform(handle);
  if (transfer.thrown) {
    std::rethrow_exception(transfer.thrown);
  }
  transfer.read_status();
  if (result != CURLE_OK) {
    transfer.reply.fault = curl().explain(result);
  }
  return transfer.reply;
}

}  // namespace moerun::hub
