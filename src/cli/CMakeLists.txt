find_package(CLI11 REQUIRED)

moerun_program(moerun
  SOURCES bench.cpp compare.cpp console.cpp fields.cpp generate.cpp inspect.cpp main.cpp
          npy_writer.cpp quantize.cpp setup.cpp tokenize.cpp trace.cpp tune.cpp
  LINKS moerun_engine moerun_hub moerun_chat CLI11::CLI11)
# CLI11 is slow to optimize, and runs once.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -Og
  COMPILE_DEFINITIONS MOERUN_VERSION="${PROJECT_VERSION}")
