moerun_test(backend_test
  SOURCES choice_test.cpp host_info_test.cpp host_test.cpp
  LINKS moerun_backend_core rapidcheck)
