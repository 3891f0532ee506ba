# A test that links this finds the cases of families.tar.xz in the folder MOERUN_FAMILY_CASES.
set(cases ${CMAKE_CURRENT_BINARY_DIR}/families)
add_custom_command(OUTPUT ${cases}.unpacked
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${cases}
  COMMAND ${CMAKE_COMMAND} -E make_directory ${cases}
  COMMAND ${CMAKE_COMMAND} -E chdir ${cases}
          ${CMAKE_COMMAND} -E tar xf ${CMAKE_CURRENT_SOURCE_DIR}/families.tar.xz
  COMMAND ${CMAKE_COMMAND} -E touch ${cases}.unpacked
  DEPENDS families.tar.xz)
add_library(family_cases INTERFACE ${cases}.unpacked)
target_compile_definitions(family_cases INTERFACE MOERUN_FAMILY_CASES="${cases}")
