find_library(MOERUN_PCRE2_LIBRARY libpcre2-8.a REQUIRED)
find_library(MOERUN_UTF8PROC_LIBRARY libutf8proc.a REQUIRED)

moerun_library(moerun_utf8 SOURCES utf8.cpp LINKS moerun_base ${MOERUN_UTF8PROC_LIBRARY})

moerun_library(moerun_tokenizer JOINED
  SOURCES
    tokenizer.cpp bpe/added_tokens.cpp bpe/decoder.cpp bpe/file.cpp bpe/merger.cpp
    bpe/normalizer.cpp bpe/pattern.cpp bpe/post_processor.cpp bpe/pre_tokenizer.cpp
    bpe/regex_syntax.cpp bpe/rewrite.cpp bpe/stretch_cache.cpp bpe/unicode.cpp
    bpe/gguf_vocabulary.cpp
  LINKS moerun_checkpoint moerun_utf8 ${MOERUN_PCRE2_LIBRARY})

add_subdirectory(jinja)

moerun_library(moerun_chat JOINED
  SOURCES
    chat_format.cpp chat_template.cpp chat/conventions.cpp chat/effort.cpp chat/history.cpp
    chat/messages.cpp chat/normalize.cpp chat/renderer.cpp chat/results.cpp chat/variables.cpp
    markup.cpp reply_parser.cpp reply/call_finder.cpp reply/context.cpp reply/element_grammar.cpp
    reply/element_reader.cpp reply/element_reading.cpp reply/element_tags.cpp
    reply/harmony_reader.cpp reply/literal.cpp
    reply/literal_grammar.cpp reply/literal_reader.cpp reply/output.cpp reply/schema.cpp
    reply/tagged_reader.cpp reply/text_stream.cpp
  LINKS moerun_tokenizer moerun_jinja)

add_subdirectory(grammar)
