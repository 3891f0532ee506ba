moerun_test(http_test SOURCES http_test.cpp LINKS moerun_http)
