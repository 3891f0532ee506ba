// Attributes, items and slices, as Jinja's immutable sandbox gives them.
#pragma once

#include "text/jinja/value.h"

namespace moerun::jinja {

// `subject.name`: a method if there is one, else an item, else undefined.
Value attribute(const Value& subject, const Value& name);

// `subject[key]`: an item if there is one, else a method, else undefined.
Value item(const Value& subject, const Value& key);

// `subject[start:stop:step]`, with none for what is left out.
Value slice(const Value& subject, const Value& start, const Value& stop, const Value& step);

}  // namespace moerun::jinja
