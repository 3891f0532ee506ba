moerun_library(moerun_jinja
  SOURCES
    access.cpp arguments.cpp budget.cpp collection_filters.cpp evaluator.cpp expression_parser.cpp
    filters.cpp globals.cpp lexer.cpp loop.cpp operators.cpp parser.cpp predicates.cpp
    printing.cpp scopes.cpp strings.cpp template.cpp unicode.cpp value.cpp
  LINKS moerun_utf8)
