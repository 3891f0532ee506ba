moerun_library(moerun_grammar JOINED
  SOURCES automata.cpp compiler.cpp demand.cpp gbnf.cpp pattern.cpp reply_grammar.cpp rules.cpp
          scalars.cpp shape.cpp value_rules.cpp
  LINKS moerun_chat)
target_link_libraries(moerun_grammar PRIVATE xgrammar)
