# Compiles the portable tier's kernels as HIP. CMake's own HIP language needs a whole ROCm, so
# commands of ours take its place, and a compiler, headers and two libraries are enough.

set(MOERUN_HIP_ARCHITECTURES gfx1151 CACHE STRING "The AMD GPUs to build for")
set(MOERUN_HIP_FLAGS "" CACHE STRING "Further flags for the HIP compiler")

set(rocm_folders $ENV{ROCM_PATH} /opt/rocm)
find_program(MOERUN_HIP_COMPILER NAMES amdclang++ hipcc HINTS ${rocm_folders} PATH_SUFFIXES bin
  REQUIRED)
find_path(MOERUN_HIP_HEADERS hip/hip_runtime.h HINTS ${rocm_folders} PATH_SUFFIXES include REQUIRED)
find_library(MOERUN_HIP_RUNTIME amdhip64 HINTS ${rocm_folders} PATH_SUFFIXES lib REQUIRED)

function(moerun_add_hip_kernels target)
  list(TRANSFORM MOERUN_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE architectures)
  separate_arguments(flags UNIX_COMMAND "${MOERUN_HIP_FLAGS}")
  foreach(source ${ARGN})
    string(REPLACE / _ name ${source})
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
    add_custom_command(OUTPUT ${object}
      COMMAND ${MOERUN_HIP_COMPILER} -x hip -std=c++20 -O3 -fPIC -fvisibility=hidden
        ${architectures} ${flags} -D__HIP_PLATFORM_AMD__ -I${PROJECT_SOURCE_DIR}/src
        -I${MOERUN_HIP_HEADERS} -include hip/hip_runtime.h -MD -MF ${object}.d
        -c ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${object}
      DEPENDS ${source}
      DEPFILE ${object}.d
      COMMENT "Building HIP object ${source}"
      VERBATIM)
    target_sources(${target} PRIVATE ${object})
  endforeach()
  target_compile_definitions(${target} PRIVATE __HIP_PLATFORM_AMD__)
  target_include_directories(${target} SYSTEM PRIVATE ${MOERUN_HIP_HEADERS})
  target_link_libraries(${target} PUBLIC ${MOERUN_HIP_RUNTIME})
endfunction()
