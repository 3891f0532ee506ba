file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moerun_test(conformance_test SOURCES ${sources} LINKS moerun_backend)
