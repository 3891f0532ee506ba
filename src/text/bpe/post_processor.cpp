#include "text/bpe/post_processor.h"

namespace moerun::bpe {
namespace {

void read_template(const Field& step, PostProcessor& processor) {
  int texts = 0;
  for (const Field& item : step["single"].items()) {
    if (item["Sequence"]) {
      ++texts;
      continue;
    }
    const std::string name = item["SpecialToken"]["id"].text();
    for (const Field& id : step["special_tokens"][name]["ids"].required().items()) {
      (texts == 0 ? processor.before : processor.after).push_back(read_id(id));
    }
  }
  if (texts != 1) {
    step["single"].reject("must hold the text exactly once");
  }
}

}  // namespace

PostProcessor::PostProcessor(const Field& field) {
  bool has_template = false;
  for (const Field& step : steps_of(field, "processors")) {
    const std::string type = step["type"].text();
    if (type == "TemplateProcessing") {
      if (has_template) {
        step.reject("is a second template, which is not supported");
      }
      has_template = true;
      read_template(step, *this);
    } else if (type != "ByteLevel") {  // Which changes only offsets.
      step["type"].unsupported();
    }
  }
}

}  // namespace moerun::bpe
