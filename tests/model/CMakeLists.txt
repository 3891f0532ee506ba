moerun_test(model_test
  SOURCES behaviour_test.cpp load_test.cpp
  LINKS checkpoint_fixtures moerun_reference moerun_cpu)
