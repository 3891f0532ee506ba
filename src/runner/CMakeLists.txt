moerun_library(moerun_runner JOINED
  SOURCES download_check.cpp generation_config.cpp model_text.cpp options.cpp reply_stream.cpp
          runner.cpp setup.cpp shared_engine.cpp
  LINKS moerun_engine moerun_hub moerun_grammar)
