moerun_test(model_test
  SOURCES behaviour_test.cpp load_test.cpp particulars_test.cpp
  LINKS checkpoint_fixtures family_cases moerun_reference moerun_cpu)
