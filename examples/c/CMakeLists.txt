cmake_minimum_required(VERSION 3.16)
project(moerun_examples C)

find_package(moerun 0.1 REQUIRED)

foreach(name generate score)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE moerun::moerun)
endforeach()
