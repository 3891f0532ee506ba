find_package(Boost 1.74 CONFIG REQUIRED)

moerun_library(moerun_http SOURCES http.cpp LINKS moerun_base)
target_link_libraries(moerun_http PRIVATE Boost::headers)
target_compile_definitions(moerun_http PRIVATE BOOST_ASIO_NO_DEPRECATED)
