moerun_test(http_test SOURCES http_test.cpp LINKS moerun_http)
moerun_test(device_fault_test SOURCES device_fault_test.cpp LINKS moerun_server)
