add_library(moerun_shared SHARED moerun.cpp options.cpp)
target_compile_options(moerun_shared PRIVATE -Wall -Wextra -Wshadow)
target_include_directories(moerun_shared INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_compile_definitions(moerun_shared PRIVATE MOERUN_VERSION="${PROJECT_VERSION}")
target_link_libraries(moerun_shared PRIVATE moerun_runner)

# The map hides the C++ runtime and the other archives, so a program may link its own of each.
# Dropping unused sections also drops what the C++ runtime alone asks of glibc 2.36.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(moerun_shared PRIVATE
  -static-libstdc++ LINKER:--version-script=${exports} LINKER:-z,defs LINKER:-z,text
  LINKER:--gc-sections)
set_target_properties(moerun_shared PROPERTIES
  OUTPUT_NAME moerun
  EXPORT_NAME moerun
  VERSION ${PROJECT_VERSION}
  SOVERSION 0
  LINK_DEPENDS ${exports}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
