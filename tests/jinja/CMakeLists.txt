moerun_test(jinja_test SOURCES jinja_test.cpp LINKS moerun_jinja)
