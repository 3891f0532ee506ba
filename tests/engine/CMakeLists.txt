moerun_test(engine_test
  SOURCES engine_test.cpp reply_test.cpp
  LINKS moerun_engine)
