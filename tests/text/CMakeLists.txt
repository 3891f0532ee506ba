moerun_test(tokenizer_test SOURCES tokenizer_test.cpp LINKS moerun_tokenizer)
moerun_test(chat_test SOURCES chat_format_test.cpp reply_parser_test.cpp LINKS moerun_chat)
