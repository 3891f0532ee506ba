#include "runner/reply_stream.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace moerun {
namespace {

Ending ending_of(Finish finish) {
  switch (finish) {
    case Finish::stop_token:
      return Ending::stop;
    case Finish::max_tokens:
      return Ending::max_tokens;
    case Finish::context:
      return Ending::context;
    default:
      return Ending::none;
  }
}

}  // namespace

ReplyStream::ReplyStream(std::shared_ptr<SharedEngine> engine, Request request, ReplyParser parser)
    : status_{.prompt_tokens = static_cast<int>(request.prompt.size())},
      parser_(std::move(parser)),
      request_(std::in_place, std::move(engine), std::move(request)) {}

std::vector<ReplyEvent> ReplyStream::advance() {
  if (has_ended()) {
    return {};
  }
  const Events events = request_->poll();
  for (const StartEvent& event : events.started) {
    status_.cached_tokens = event.cached_tokens;
  }
  std::vector<ReplyEvent> news;
  for (const TokenEvent& event : events.tokens) {
    require_finite(event);
    ++status_.tokens;
    if (event.finish != Finish::stop_token) {
      std::ranges::move(parser_.add(event.token), std::back_inserter(news));
    }
    if (event.finish != Finish::no || parser_.stopped()) {
      std::ranges::move(end(ending_of(event.finish)), std::back_inserter(news));
      break;
    }
  }
  return news;
}

std::vector<ReplyEvent> ReplyStream::cancel() {
  return has_ended() ? std::vector<ReplyEvent>() : end(Ending::cancelled);
}

std::vector<ReplyEvent> ReplyStream::end(Ending ending) {
  request_.reset();
  std::vector<ReplyEvent> rest = parser_.finish();
  status_.ending = parser_.stopped() ? Ending::stop : ending;
  return rest;
}

}  // namespace moerun
