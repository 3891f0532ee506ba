moerun_test(conformance_test
  SOURCES attention_test.cpp extremes_test.cpp feed_forward_test.cpp harness.cpp memory_test.cpp
    recurrent_test.cpp sampling_test.cpp schedule.cpp weights.cpp weights_test.cpp
  LINKS moerun_backend)
