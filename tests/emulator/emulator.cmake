# Compiles the GPU's kernels for the host, where threads are fibers. Headers in `include` take the
# place of CUDA's, and of those of the kernels that hold PTX.

set(MOERUN_TENSOR_TIERS ON)

function(moerun_emulate_kernels target)
  set(folder ${PROJECT_SOURCE_DIR}/tests/emulator)
  target_sources(${target} PRIVATE ${folder}/runtime.cpp ${folder}/threads.cpp ${folder}/units.cpp)
  target_include_directories(${target} BEFORE PRIVATE ${folder}/include)
  target_compile_options(${target} PRIVATE -fno-extern-tls-init -ftls-model=initial-exec)
  target_link_libraries(${target} PRIVATE Boost::context)
  set(flags -xc++ -O1 -w -fno-strict-aliasing -include ${folder}/include/language.h
    -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${flags}")
endfunction()

set(Boost_USE_STATIC_LIBS ON)
find_package(Boost REQUIRED context)
