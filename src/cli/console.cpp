#include "cli/console.h"

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <string>
#include <system_error>

#include "base/fail.h"

namespace moerun::cli {
namespace {

// A parent such as `timeout` sends one interruption twice, to the program and to its group.
constexpr std::int64_t kSameInterruptMs = 250;

std::atomic<std::int64_t> interrupt_ms = -1;
std::atomic<SecondInterrupt> second_interrupt;

void on_interrupt(int signal_number) {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const std::int64_t now_ms = now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
  const std::int64_t last_ms = interrupt_ms.exchange(now_ms);
  if (second_interrupt == SecondInterrupt::ends_program && last_ms >= 0 &&
      now_ms - last_ms > kSameInterruptMs) {
    std::signal(signal_number, SIG_DFL);
    std::raise(signal_number);
  }
}

void catch_signal(int signal_number) {
  struct sigaction action{};
  action.sa_handler = on_interrupt;
  action.sa_flags = SA_RESTART;
  sigaction(signal_number, &action, nullptr);
}

}  // namespace

bool print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) {
    return true;
  }
  if (errno != EPIPE) {
    fail("cannot write to standard output: {}", std::generic_category().message(errno));
  }
  return false;
}

void tell(std::string_view line) {
  const std::string text = without_controls(line) + '\n';
  std::fwrite(text.data(), 1, text.size(), stderr);
}

std::string without_controls(std::string_view text) {
  std::string shown;
  for (const unsigned char byte : text) {
    if (byte >= 0x80 && byte < 0xA0 && shown.ends_with('\xC2')) {  // U+0080 to U+009F
      shown.pop_back();
      shown += "\uFFFD";
    } else if ((byte >= ' ' && byte != 0x7F) || byte == '\t' || byte == '\n') {
      shown += static_cast<char>(byte);
    } else if (byte != '\r') {
      shown += "\xE2\x90";  // The Control Pictures, from U+2400.
      shown += static_cast<char>(byte == 0x7F ? 0xA1 : 0x80 + byte);
    }
  }
  return shown;
}

void catch_interrupt(SecondInterrupt second) {
  second_interrupt = second;
  interrupt_ms = -1;
  catch_signal(SIGINT);
}

void catch_termination() {
  catch_signal(SIGTERM);
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) {  // Under nohup it stays ignored.
    catch_signal(SIGHUP);
  }
}

bool interrupted() {
  return interrupt_ms >= 0;
}

}  // namespace moerun::cli
