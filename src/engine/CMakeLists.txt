find_library(MOERUN_UTF8PROC_LIBRARY libutf8proc.a REQUIRED)

moerun_library(moerun_engine
  SOURCES benchmark.cpp block_timer.cpp capacity.cpp engine.cpp generation_config.cpp
          reply_text.cpp sequence.cpp teacher_forcing.cpp tuner.cpp
  LINKS moerun_backend ${MOERUN_UTF8PROC_LIBRARY})
