moerun_test(tokenizer_test SOURCES tokenizer_test.cpp LINKS moerun_tokenizer)
