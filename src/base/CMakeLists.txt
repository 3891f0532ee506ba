moerun_library(moerun_base
  SOURCES
    core_limits.cpp files.cpp fmt_library.cpp interruption.cpp json_field.cpp load_progress.cpp
    parse_json.cpp size_text.cpp thread_pool.cpp
  LINKS nlohmann_json::nlohmann_json Threads::Threads)
# fmt's headers without FMT_HEADER_ONLY: fmt_library.cpp holds the rest.
target_include_directories(moerun_base SYSTEM PUBLIC
  $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)
