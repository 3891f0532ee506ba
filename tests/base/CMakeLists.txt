moerun_test(base_test SOURCES json_test.cpp thread_pool_test.cpp LINKS checkpoint_fixtures)
