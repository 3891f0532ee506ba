find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind 3 CONFIG REQUIRED PATHS ${nanobind_folder} NO_DEFAULT_PATH)

# With nanobind's runtime in a package of its own, one wheel serves every Python from 3.11 on.
# Exceptions pass between the two, so this module shares the system's libstdc++.
nanobind_add_module(_core BACKEND_MODULE nanobind_backend BACKEND_PYPI nanobind_backend
  STABLE_ABI_VERSION 3.11 NB_DOMAIN moerun NB_SUPPRESS_WARNINGS core.cpp)
moerun_configure(_core)
target_compile_definitions(_core PRIVATE MOERUN_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE moerun_runner)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

# The build folder gets a whole package, which PYTHONPATH=build/python finds.
set(package ${CMAKE_CURRENT_BINARY_DIR}/moerun)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
foreach(name __init__.py _core.pyi _model.py _reply.py py.typed)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/moerun/${name} ${package}/${name} SYMBOLIC)
endforeach()

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION moerun COMPONENT wheel)
  install(TARGETS moerun RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT wheel)
endif()
