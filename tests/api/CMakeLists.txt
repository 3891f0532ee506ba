moerun_test(api_test SOURCES api_test.cpp LINKS moerun_shared Threads::Threads)
