#include "runner/reply_stream.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace moerun {
namespace {

using Kind = ReplyEvent::Kind;

void append(std::vector<ReplyEvent>& pieces, std::vector<ReplyEvent> more) {
  std::ranges::move(more, std::back_inserter(pieces));
}

// Of a choice whose text has not ended it.
Ending ending_of(const Delta& delta) {
  switch (delta.keeps_token ? delta.event.finish : Finish::max_tokens) {
    case Finish::stop_token:
      return Ending::stop_token;
    case Finish::max_tokens:
    case Finish::dead_end:
      return Ending::max_tokens;
    case Finish::context:
      return Ending::context;
    default:
      return Ending::none;
  }
}

}  // namespace

ReplyStream::ReplyStream(std::shared_ptr<SharedEngine> engine,
                         std::shared_ptr<const ModelText> text, std::vector<Request> requests,
                         ReplyFormat format, ReplyOptions options)
    : text_(std::move(text)),
      format_(std::move(format)),
      options_(std::move(options)),
      choices_(requests.size()) {
  for (std::size_t index = 0; index < requests.size(); index += options_.copies) {
    status_.prompt_tokens += std::ssize(requests[index].prompt);
  }
  request_ = std::make_unique<RunningRequest>(std::move(engine), std::move(requests));
}

void ReplyStream::read(const std::function<void(Delta&)>& take) {
  if (!request_) {
    return;
  }
  const News news = request_->take();
  status_.times = news.times;
  for (const StartEvent& event : news.events.started) {
    status_.cached_tokens += event.request % options_.copies == 0 ? event.cached_tokens : 0;
  }
  int kept_ahead = 0;  // A step's first events are its kept drafts. A stop string may cut them off.
  for (const TokenEvent& event : news.events.tokens) {
    kept_ahead += event.kept_drafts;
    const int own_draft = std::min(kept_ahead, 1);
    kept_ahead -= own_draft;
    Choice& choice = choices_.at(event.request);
    if (choice.has_ended) {
      continue;
    }
    require_finite(event);
    Delta delta{static_cast<int>(event.request), event, options_.keeps_tokens};
    parse(choice, delta);
    count(choice, delta);
    status_.kept_drafts += own_draft;
    if (delta.ending != Ending::none) {
      end(choice, delta);
    }
    take(delta);
  }
}

// Reads a token's text, and decides whether the choice ends with it.
void ReplyStream::parse(Choice& choice, Delta& delta) const {
  if (!choice.parser) {
    choice.parser.emplace(text_->tokenizer, format_, options_.stops);
  }
  ReplyParser& parser = *choice.parser;
  if (delta.shows_token()) {
    delta.pieces = parser.add(text_->shown(delta.event.token));
  }
  delta.ending = parser.stopped() ? Ending::stop_token : ending_of(delta);
  if (delta.ending != Ending::none) {
    append(delta.pieces, parser.finish(is_cut(delta.ending) ? ReplyEnd::cut : ReplyEnd::natural));
  }
  if (std::optional<std::string> stop = parser.stop_string()) {
    delta.ending = Ending::stop_string;
    delta.stop_string = std::move(*stop);
  }
  const auto call = std::ranges::find(delta.pieces, Kind::tool_call, &ReplyEvent::kind);
  const bool is_last_call = call != delta.pieces.end() && options_.ends_at_first_call;
  choice.has_called = choice.has_called || call != delta.pieces.end();
  if (is_last_call) {
    delta.pieces.erase(call + 1, delta.pieces.end());
  }
  if (choice.has_called && !is_cut(delta.ending) &&
      (is_last_call || delta.ending != Ending::none)) {
    delta.ending = Ending::tool_calls;
  }
}

void ReplyStream::count(Choice& choice, const Delta& delta) {
  status_.tokens += delta.keeps_token ? 1 : 0;
  status_.drafts += delta.event.drafts;
  ++choice.silent_tokens;
  if (!delta.pieces.empty()) {
    const int tokens = std::exchange(choice.silent_tokens, 0);
    status_.reasoning_tokens += delta.pieces.front().kind == Kind::reasoning ? tokens : 0;
  }
}

void ReplyStream::end(Choice& choice, const Delta& delta) {
  choice.parser.reset();
  choice.has_ended = true;
  if (++ended_choices_ == choices_.size()) {
    status_.ending = delta.ending;
    request_.reset();
  } else if (delta.event.finish == Finish::no) {
    request_->cancel(delta.choice);
  }
}

std::vector<ReplyEvent> ReplyStream::advance() {
  std::vector<ReplyEvent> pieces;
  if (request_) {
    request_->step();
    read([&](Delta& delta) { append(pieces, std::move(delta.pieces)); });
  }
  return pieces;
}

std::vector<ReplyEvent> ReplyStream::cancel() {
  std::vector<ReplyEvent> pieces;
  if (request_) {
    request_.reset();
    status_.ending = Ending::cancelled;
    for (Choice& choice : choices_) {
      append(pieces,
             choice.parser ? choice.parser->finish(ReplyEnd::cut) : std::vector<ReplyEvent>());
    }
  }
  return pieces;
}

}  // namespace moerun
