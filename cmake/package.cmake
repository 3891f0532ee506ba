# What `cmake --install` and CPack deliver. Every path is relative, so the whole can be moved.

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME native)
# Every distribution's tools search `lib`, and the .deb and the tarball then have one layout.
set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "Where libraries go, under the prefix")
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(TARGETS moerun)
install(TARGETS moerun_shared EXPORT moerun INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES src/api/moerun.h TYPE INCLUDE)

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/moerun)
install(EXPORT moerun NAMESPACE moerun:: FILE moerunConfig.cmake DESTINATION ${config_folder})
write_basic_package_version_file(moerunConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/moerunConfigVersion.cmake DESTINATION ${config_folder})

file(RELATIVE_PATH includes_from_libraries
  ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(src/api/moerun.pc.in moerun.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/moerun.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

install(FILES deploy/moerun.service DESTINATION lib/systemd/system)
install(DIRECTORY deploy docs examples DESTINATION ${CMAKE_INSTALL_DOCDIR} USE_SOURCE_PERMISSIONS
  PATTERN __pycache__ EXCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} RENAME copyright)

# The notices of the libraries that are linked in, as Debian ships them. Boost asks for none.
foreach(package libbsd-dev libcli11-dev libedit-dev libfmt-dev libjs-markdown-it libmd-dev
                libncurses-dev libpcre2-dev libssl-dev libutf8proc-dev nlohmann-json3-dev)
  file(REAL_PATH /usr/share/doc/${package}/copyright notice)
  install(FILES ${notice} RENAME ${package} DESTINATION ${CMAKE_INSTALL_DOCDIR}/licenses OPTIONAL)
  if(SKBUILD)
    install(FILES ${notice} RENAME ${package} DESTINATION ${SKBUILD_METADATA_DIR}/licenses
      COMPONENT wheel OPTIONAL)
  endif()
endforeach()

# And those of xgrammar and of what it includes. picojson's is at the top of its header.
file(READ ${xgrammar_source}/3rdparty/picojson/picojson.h notice LIMIT 4000)
string(FIND "${notice}" "*/" end)
string(SUBSTRING "${notice}" 0 ${end} notices)
foreach(file NOTICE LICENSE 3rdparty/dlpack/LICENSE)
  file(READ ${xgrammar_source}/${file} notice)
  string(APPEND notices "\n\n${notice}")
endforeach()
set(notice ${PROJECT_BINARY_DIR}/licenses/xgrammar)
file(WRITE ${notice} "${notices}")
install(FILES ${notice} DESTINATION ${CMAKE_INSTALL_DOCDIR}/licenses)
if(SKBUILD)
  install(FILES ${notice} DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT wheel)
endif()

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} moerun native /)
set(CPACK_PACKAGE_FILE_NAME moerun-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Runs quantized mixture-of-experts language models")
set(CPACK_PACKAGE_DESCRIPTION "The moerun command, and a C library with its header.")
set(CPACK_PACKAGE_CONTACT "The moerun authors")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libcurl4, ca-certificates")
set(CPACK_DEBIAN_COMPRESSION_TYPE xz)
include(CPack)
