moerun_test(base_test SOURCES thread_pool_test.cpp LINKS moerun_base)
