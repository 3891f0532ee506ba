// The grammar of a whole reply: its reasoning, its calls and its answer, in the model's markup.
#pragma once

#include <memory>
#include <string>

#include "text/grammar/demand.h"
#include "text/reply_parser.h"

namespace moerun {

inline constexpr std::size_t kMaxOwnGrammarBytes = 64 << 10;

// Texts in xgrammar's EBNF. The reply is the first, and then the second if there is one.
struct ReplyGrammar {
  std::string rules;
  std::string own_rules{};  // The user's.
  std::string place{};      // Of the field to blame if it does not compile, as a message starts.
  std::string field{};      // Its path.
};

// Null if the demand leaves the reply free. It takes time in step with the schemas' size, and
// throws an Error that names the place if one cannot be used.
std::shared_ptr<const ReplyGrammar> make_reply_grammar(const ReplyDemand& demand,
                                                       const ReplyFormat& format,
                                                       const Tokenizer& tokenizer);

}  // namespace moerun
