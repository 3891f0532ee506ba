find_package(CLI11 REQUIRED)

# libedit and what it calls, as archives, so that the program needs only libc.
foreach(name edit tinfo bsd md)
  find_library(MOERUN_${name}_LIBRARY lib${name}.a REQUIRED)
  list(APPEND line_editing ${MOERUN_${name}_LIBRARY})
endforeach()

moerun_program(moerun
  SOURCES bench.cpp chat.cpp compare.cpp compare_logits.cpp console.cpp fields.cpp generate.cpp
          inspect.cpp line_reader.cpp list.cpp llama_flags.cpp main.cpp meter.cpp npy_writer.cpp
          pull.cpp quantize.cpp remove.cpp reply_view.cpp serve.cpp settings.cpp speaker.cpp
          text_input.cpp timing.cpp tokenize.cpp trace.cpp transcript.cpp tune.cpp
  LINKS moerun_bench moerun_runner moerun_server CLI11::CLI11 ${line_editing})
moerun_join_sources(moerun)
# The precompiled headers suit -fPIC alone, and CMake gives a program -fPIE.
moerun_share_headers(moerun)
set_target_properties(moerun PROPERTIES POSITION_INDEPENDENT_CODE OFF)
target_compile_options(moerun PRIVATE -fPIC)
# With libbsd's arc4random in place of glibc 2.36's, the program also runs on Ubuntu 22.04.
target_link_options(moerun PRIVATE LINKER:-u,arc4random)
# CLI11 is slow to optimize, and runs once.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -Og
  COMPILE_DEFINITIONS MOERUN_VERSION="${PROJECT_VERSION}")
