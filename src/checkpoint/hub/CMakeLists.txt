# libcurl is opened at run time, so the build needs its header alone.
find_path(MOERUN_CURL_HEADERS curl/curl.h REQUIRED)
find_library(MOERUN_CRYPTO_LIBRARY NAMES libcrypto.a crypto REQUIRED)

moerun_library(moerun_hub
  SOURCES cache.cpp cached_files.cpp checksum.cpp http.cpp hub.cpp inventory.cpp other_programs.cpp
          progress.cpp quantized_copy.cpp remote.cpp removal.cpp settings.cpp
  LINKS moerun_checkpoint ${MOERUN_CRYPTO_LIBRARY} ${CMAKE_DL_LIBS})
target_include_directories(moerun_hub SYSTEM PRIVATE ${MOERUN_CURL_HEADERS})
# OpenSSL's plain hash functions link as a few files, where its newer interface brings megabytes.
target_compile_definitions(moerun_hub PRIVATE OPENSSL_API_COMPAT=10101)
