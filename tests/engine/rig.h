#pragma once

#include "fake_backend.h"
#include "requests.h"

namespace moerun {

// A fake backend with its engine.
struct Rig {
  static constexpr int kVocabulary = 1000;

  Rig(DeviceKind device, bool recurrent, const Capacity& capacity, int parallel,
      const DraftSetting& drafts = {})
      : model(FakeBackend::model(kVocabulary,
                                 recurrent ? FakeBackend::recurrent_mixer() : Attention{})),
        backend(capacity, model),
        engine(backend, device, capacity, model, parallel, drafts) {}

  // Checks the reply, and returns how much of the prompt was cached.
  int cached_of(const Tokens& prompt, std::vector<int> snapshots = {}, int max_tokens = 1) {
    const Reply reply =
        reply_to(engine, reusing(request_for(prompt, max_tokens), std::move(snapshots)));
    EXPECT_EQ(reply.tokens, backend.reply(prompt, max_tokens));
    return reply.cached.value_or(-1);
  }

  ModelDescription model;
  FakeBackend backend;
  Engine engine;
};

}  // namespace moerun
