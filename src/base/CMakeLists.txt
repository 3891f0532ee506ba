moerun_library(moerun_base
  SOURCES files.cpp thread_pool.cpp
  LINKS fmt::fmt-header-only nlohmann_json::nlohmann_json Threads::Threads)
