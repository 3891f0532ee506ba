# The target `xgrammar`, from the source package that requirements/xgrammar.txt pins. Its own CMake
# project insists on -Werror, LTO and Python bindings, so only its sources are used.

set(MOERUN_XGRAMMAR "$ENV{MOERUN_XGRAMMAR}" CACHE PATH
  "xgrammar's source package, as an archive or unpacked. If empty, pip downloads it")

set(xgrammar_pin ${PROJECT_SOURCE_DIR}/requirements/xgrammar.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${xgrammar_pin})
file(READ ${xgrammar_pin} pin)
string(REGEX MATCH "xgrammar==([0-9.]+) --hash=sha256:([0-9a-f]+)" pin "${pin}")
set(xgrammar_name xgrammar-${CMAKE_MATCH_1})
set(xgrammar_hash ${CMAKE_MATCH_2})

# Any pip will do, and it follows the user's index and proxy. The variables that are unset are how
# `pip install` hides the installed packages, pip among them, from a build.
function(download_xgrammar folder)
  message(NOTICE "Downloading ${xgrammar_name}")
  set(clean ${CMAKE_COMMAND} -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE
    --unset=PIP_BUILD_TRACKER)
  set(why "No Python with pip was found (Debian's python3-pip).")
  foreach(python ${Python_EXECUTABLE} python3 /usr/bin/python3)
    execute_process(COMMAND ${clean} ${python} -m pip --version
      RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
    if(status EQUAL 0)
      execute_process(
        COMMAND ${clean} ${python} -m pip download --no-deps --no-binary xgrammar
                --require-hashes --requirement ${xgrammar_pin} --dest ${folder}
        RESULT_VARIABLE status OUTPUT_VARIABLE why ERROR_VARIABLE why)
      break()
    endif()
  endforeach()
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "${why}\nCould not download ${xgrammar_name}.tar.gz. "
      "Get it in another way, and set MOERUN_XGRAMMAR to its path.")
  endif()
endfunction()

function(unpack_xgrammar archive folder)
  file(SHA256 ${archive} hash)
  if(NOT hash STREQUAL xgrammar_hash)
    message(FATAL_ERROR "${archive} is not ${xgrammar_name}.tar.gz: its SHA-256 is ${hash}")
  endif()
  set(parts cpp include 3rdparty/picojson 3rdparty/dlpack/include 3rdparty/dlpack/LICENSE
    LICENSE NOTICE)
  list(TRANSFORM parts PREPEND ${xgrammar_name}/)
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${folder} PATTERNS ${parts})
  file(TOUCH ${folder}/${xgrammar_name}/unpacked)
endfunction()

set(xgrammar_source ${PROJECT_BINARY_DIR}/${xgrammar_name})
if(IS_DIRECTORY "${MOERUN_XGRAMMAR}")
  set(xgrammar_source ${MOERUN_XGRAMMAR})
elseif(MOERUN_XGRAMMAR AND NOT EXISTS ${xgrammar_source}/unpacked)
  unpack_xgrammar(${MOERUN_XGRAMMAR} ${PROJECT_BINARY_DIR})
elseif(NOT EXISTS ${xgrammar_source}/unpacked)
  download_xgrammar(${PROJECT_BINARY_DIR})
  unpack_xgrammar(${xgrammar_source}.tar.gz ${PROJECT_BINARY_DIR})
endif()

function(xgrammar_library name kind)
  add_library(${name} ${kind} ${ARGN})
  set_target_properties(${name} PROPERTIES CXX_STANDARD 17)
  target_include_directories(${name} SYSTEM PUBLIC ${xgrammar_source}/include ${xgrammar_source}/cpp
    ${xgrammar_source}/3rdparty/picojson ${xgrammar_source}/3rdparty/dlpack/include)
  # With the first, src/text/grammar gets its messages, which it would otherwise print.
  target_compile_definitions(${name} PUBLIC XGRAMMAR_LOG_CUSTOMIZE=1 XGRAMMAR_ENABLE_CPPTRACE=0
    XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
  target_compile_options(${name} PRIVATE -w)
endfunction()

# Its readers of other notations than EBNF must be linked, but hardly run. Optimizing them would
# take half of its build.
file(GLOB hot_files ${xgrammar_source}/cpp/*.cc ${xgrammar_source}/cpp/support/*.cc)
file(GLOB cold_files ${xgrammar_source}/cpp/*_converter.cc ${xgrammar_source}/cpp/structural_tag.cc)
file(GLOB small_files ${xgrammar_source}/cpp/converter_ext/*.cc ${xgrammar_source}/cpp/testing.cc)
list(REMOVE_ITEM hot_files ${cold_files} ${small_files})
xgrammar_library(xgrammar_readers OBJECT ${cold_files} ${small_files})
target_compile_options(xgrammar_readers PRIVATE -O0)
set_target_properties(xgrammar_readers PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${small_files} PROPERTIES UNITY_GROUP small)
xgrammar_library(xgrammar STATIC ${hot_files} $<TARGET_OBJECTS:xgrammar_readers>)
# src/text/grammar/compiler.cpp says why.
set_source_files_properties(${xgrammar_source}/cpp/grammar_compiler.cc PROPERTIES
  COMPILE_DEFINITIONS PopulateRepeatInteriorBitsets=PopulateBitsetsLater)
