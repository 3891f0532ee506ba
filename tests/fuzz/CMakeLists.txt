# `make fuzz` builds these as libFuzzer programs, and has CTest run them. Any other build only
# compiles them, so that they keep up with the code and clang-tidy reads them.

set(MOERUN_FUZZ_SECONDS 600 CACHE STRING "How long each fuzz target runs")
add_custom_target(fuzzers)

function(moerun_fuzzer name library)
  set(target ${name}_fuzzer)
  if(MOERUN_FUZZ)
    add_executable(${target} ${target}.cpp)
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
    # New inputs go to the first folder, and so build up from run to run.
    set(corpus ${PROJECT_BINARY_DIR}/corpus/${name})
    file(MAKE_DIRECTORY ${corpus})
    file(GLOB seeds seeds/${name})
    file(GLOB dictionary ${name}.dict)
    list(TRANSFORM dictionary PREPEND -dict=)
    add_test(NAME ${target} COMMAND ${target} ${corpus} ${seeds} ${dictionary}
      -max_total_time=${MOERUN_FUZZ_SECONDS} -timeout=30 -verbosity=0 -print_funcs=0
      -print_final_stats=1 -artifact_prefix=${PROJECT_BINARY_DIR}/${name}-)
  else()
    add_library(${target} OBJECT ${target}.cpp)
  endif()
  moerun_configure(${target})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${target} PRIVATE ${library})
  add_dependencies(fuzzers ${target})
endfunction()

moerun_fuzzer(gguf "moerun_model;moerun_tokenizer")
moerun_fuzzer(reply moerun_chat)
moerun_fuzzer(safetensors moerun_checkpoint)
moerun_fuzzer(template moerun_chat)
moerun_fuzzer(tokenizer moerun_tokenizer)
