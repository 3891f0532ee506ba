#include "server/jobs.h"

#include <algorithm>

namespace moerun::server {

using Kind = ReplyEvent::Kind;

struct Jobs::Choice {
  Ticket ticket;
  ReplyParser parser;
  bool has_called = false;
  int silent_tokens = 0;  // Since the last piece. They count as of the next one's kind.
};

struct Jobs::Job {
  // Reads a token's text, and decides whether the choice ends with it.
  void read(Delta& delta) {
    Choice& choice = choices.at(delta.choice);
    const Finish finish = delta.event.finish;
    if (delta.keeps_token && finish != Finish::stop_token) {
      delta.pieces = choice.parser.add(model.shown(delta.event.token));
    }
    const bool ends = finish != Finish::no || choice.parser.stopped();
    if (ends) {
      std::ranges::move(choice.parser.finish(), std::back_inserter(delta.pieces));
    }
    const auto call = std::ranges::find(delta.pieces, Kind::tool_call, &ReplyEvent::kind);
    choice.has_called = choice.has_called || call != delta.pieces.end();
    if (choice.has_called && generation.ends_at_first_call) {
      delta.pieces.erase(call + 1, delta.pieces.end());
      delta.ending = Ending::tool_calls;
    } else if (ends) {
      delta.ending = ending_of(choice, delta);
      delta.stop_string = choice.parser.stop_string().value_or("");
    }
  }

  static Ending ending_of(const Choice& choice, const Delta& delta) {
    if (choice.has_called) {
      return Ending::tool_calls;
    }
    if (choice.parser.stop_string()) {
      return Ending::stop_string;
    }
    const bool stopped = delta.event.finish == Finish::stop_token || choice.parser.stopped();
    return stopped && delta.keeps_token ? Ending::stop_token : Ending::length;
  }

  void count(const Delta& delta) {
    Choice& choice = choices.at(delta.choice);
    reply().usage.completion += delta.keeps_token ? 1 : 0;
    ++choice.silent_tokens;
    if (!delta.pieces.empty()) {
      const int tokens = std::exchange(choice.silent_tokens, 0);
      reply().usage.reasoning += delta.pieces.front().kind == Kind::reasoning ? tokens : 0;
    }
  }

  void flush() const {
    if (reply().streams()) {
      exchange->write(reply().take_output());
    }
  }

  [[nodiscard]] Reply& reply() const { return *generation.reply; }

  const ServedModel& model;
  Generation generation;
  std::shared_ptr<HttpExchange> exchange;
  std::vector<Choice> choices{};
  int ended = 0;  // Choices.
};

void Jobs::start(const ServedModel& model, Generation generation,
                 std::shared_ptr<HttpExchange> exchange) {
  const auto job = std::make_shared<Job>(model, std::move(generation), std::move(exchange));
  jobs_.insert(job);
  for (Request& request : job->generation.choices) {
    const Ticket ticket = engine_.add(std::move(request));
    places_[ticket] = {job, static_cast<int>(job->choices.size())};
    ReplyParser parser(model.tokenizer, job->generation.format, job->generation.stops);
    job->choices.push_back({ticket, std::move(parser)});
  }
  // The exchange lets go of these when its answer ends.
  const auto ping = [job] {
    job->reply().ping();
    job->flush();
  };
  job->exchange->watch([this, job] { drop(job); }, ping);
  job->reply().usage.prompt = job->generation.prompt_tokens;
  if (job->reply().streams()) {
    job->exchange->begin_stream("text/event-stream; charset=utf-8");
  }
  job->reply().begin();
  job->flush();
  if (job->generation.refusal) {
    fail(job, *job->generation.refusal);
  }
}

void Jobs::take(const StepReport& report) {
  for (const auto& [ticket, why] : report.refused) {
    if (places_.contains(ticket)) {
      const Place place = places_.at(ticket);
      fail(place.job, ApiError(400, why));
    }
  }
  for (const StartEvent& event : report.events.started) {
    if (places_.contains(event.request)) {
      const auto& [job, choice] = places_.at(event.request);
      job->reply().usage.cached += choice % job->generation.copies == 0 ? event.cached_tokens : 0;
    }
  }
  for (const TokenEvent& event : report.events.tokens) {
    if (places_.contains(event.request)) {
      const Place place = places_.at(event.request);
      try {
        require_finite(event);
        take(place.job, place.choice, event);
      } catch (const std::exception& error) {
        fail(place.job, ApiError(500, error.what()));
      }
    }
  }
}

void Jobs::take(const JobPointer& job, int index, const TokenEvent& event) {
  Delta delta{.choice = index, .event = event, .keeps_token = job->generation.keeps_tokens};
  job->read(delta);
  job->count(delta);
  job->reply().add(delta);
  if (delta.ending) {
    release(event.request);
    ++job->ended;
  }
  if (job->ended == std::ssize(job->choices)) {
    finish(job);
  } else {
    job->flush();
  }
}

void Jobs::finish(const JobPointer& job) {
  job->reply().end();
  job->flush();
  if (job->reply().streams()) {
    job->exchange->end_stream();
  } else {
    job->exchange->respond(json_response(200, job->reply().take_output()));
  }
  drop(job);
}

void Jobs::fail(const JobPointer& job, const ApiError& error) {
  if (job->reply().streams()) {
    job->reply().fail(error);
    job->flush();
    job->exchange->end_stream();
  } else {
    job->exchange->respond(error_response(error, job->reply().dialect()));
  }
  drop(job);
}

void Jobs::fail_all(const ApiError& error) {
  for (const JobPointer& job : std::exchange(jobs_, {})) {
    fail(job, error);
  }
}

void Jobs::drop(const JobPointer& job) {
  for (const Choice& choice : job->choices) {
    release(choice.ticket);
  }
  job->exchange->watch({}, {});
  jobs_.erase(job);
}

void Jobs::release(Ticket ticket) {
  if (places_.erase(ticket) > 0) {
    engine_.cancel(ticket);
  }
}

}  // namespace moerun::server
