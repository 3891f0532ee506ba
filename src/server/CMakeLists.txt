find_package(Boost 1.74 CONFIG REQUIRED)

moerun_library(moerun_http SOURCES http.cpp memory_budget.cpp LINKS moerun_base)
target_link_libraries(moerun_http PRIVATE Boost::headers)
target_compile_definitions(moerun_http PRIVATE BOOST_ASIO_NO_DEPRECATED)

include(page/embed.cmake)

moerun_library(moerun_server JOINED
  SOURCES access.cpp api_error.cpp conversation.cpp demands.cpp generation.cpp job.cpp jobs.cpp json.cpp
          metrics.cpp reading.cpp refused_fields.cpp reply.cpp request_body.cpp request_log.cpp
          request_memory.cpp routes.cpp server.cpp api/chat_completions.cpp api/choices_reply.cpp
          api/completions.cpp api/messages.cpp api/messages_reply.cpp api/queries.cpp
          api/responses.cpp api/responses_reply.cpp
  LINKS moerun_http moerun_runner)
target_sources(moerun_server PRIVATE page.cpp)
target_include_directories(moerun_server PRIVATE ${PROJECT_BINARY_DIR}/generated)

# These are mostly templates, slow to optimize further, and a token spends microseconds in them.
target_compile_options(moerun_http PRIVATE -O1)
target_compile_options(moerun_server PRIVATE -O1)
