moerun_test(tokenizer_test SOURCES round_trip_test.cpp tokenizer_test.cpp
  LINKS moerun_tokenizer rapidcheck)
moerun_test(chat_test SOURCES chat_format_test.cpp history_test.cpp LINKS moerun_chat)
moerun_test(reply_test
  SOURCES call_property_test.cpp call_slips_test.cpp element_readings.cpp reply_parser_test.cpp
  LINKS moerun_chat)
# The objects have the functions that xgrammar calls back.
moerun_test(automata_test SOURCES automata_test.cpp $<TARGET_OBJECTS:moerun_grammar>
  LINKS moerun_chat xgrammar)
