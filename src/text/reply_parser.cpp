#include "text/reply_parser.h"

#include <utility>

#include "text/reply/output.h"
#include "text/take_prefix.h"

namespace moerun {

struct ReplyParser::Parts {
  Parts(Tokenizer vocabulary, const ReplyFormat& format, std::vector<std::string> stops)
      : context(std::move(vocabulary), format),
        drops_space(format.starts_text && context.tokenizer().strips_leading_space()),
        output(std::move(stops)),
        reader(format.markup == Markup::harmony ? reply::make_harmony_reader(context, output)
                                                : reply::make_tagged_reader(context, output)) {}

  void read(std::string_view text) const {
    for (const char byte : text) {
      reader->read(byte);
    }
  }

  reply::Context context;
  bool drops_space;
  reply::Utf8Stream characters;
  reply::Output output;
  std::unique_ptr<reply::Reader> reader;
};

ReplyParser::ReplyParser(Tokenizer tokenizer, const ReplyFormat& format,
                         std::vector<std::string> stops) {
  std::erase(stops, "");
  parts_ = std::make_unique<Parts>(std::move(tokenizer), format, std::move(stops));
}

ReplyParser::ReplyParser(ReplyParser&& other) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&& other) noexcept = default;
ReplyParser::~ReplyParser() = default;

std::vector<ReplyEvent> ReplyParser::add(TokenId token) {
  std::string_view bytes = parts_->context.tokenizer().bytes_of(token);
  if (std::exchange(parts_->drops_space, false)) {
    take_prefix(bytes, " ");
  }
  if (parts_->context.is_tag(token)) {
    parts_->read(parts_->characters.finish() + reply::kTokenMark);
  }
  parts_->read(parts_->characters.add(bytes));
  return parts_->output.take();
}

std::vector<ReplyEvent> ReplyParser::finish(ReplyEnd end) {
  parts_->read(parts_->characters.finish());
  parts_->reader->finish(end);
  parts_->output.flush();
  return parts_->output.take();
}

bool ReplyParser::stopped() const {
  return parts_->output.stopped();
}

std::optional<std::string> ReplyParser::stop_string() const {
  return parts_->output.stop_string();
}

}  // namespace moerun
