#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/context.h"
#include "text/reply/text_stream.h"
#include "text/reply_parser.h"

namespace moerun::reply {

using Kind = ReplyEvent::Kind;

// Collects a reply's events, and ends them at a stop string in the content.
class Output {
 public:
  // No stop string is empty.
  explicit Output(std::vector<std::string> stops) : stops_(std::move(stops)) {}

  void write(Kind kind, std::string_view marked);
  void add(ReplyEvent event);

  // Gives up what may have become a stop string.
  void flush();

  // Nothing more is written.
  void stop();

  // The events since the last time.
  std::vector<ReplyEvent> take();

  [[nodiscard]] bool stopped() const { return stopped_; }
  [[nodiscard]] const std::optional<std::string>& stop_string() const { return stop_string_; }

 private:
  void append(Kind kind, std::string_view text);

  TagFinder stops_;
  std::vector<ReplyEvent> events_;
  bool stopped_ = false;
  std::optional<std::string> stop_string_;
};

// Reads one kind of markup a byte at a time, so that how ordinary tokens cut the text cannot
// matter.
class Reader {
 public:
  virtual ~Reader() = default;
  virtual void read(char byte) = 0;
  virtual void finish(ReplyEnd end) = 0;
};

// The context and the output outlive the reader.
std::unique_ptr<Reader> make_tagged_reader(const Context& context, Output& output);
std::unique_ptr<Reader> make_harmony_reader(const Context& context, Output& output);

}  // namespace moerun::reply
