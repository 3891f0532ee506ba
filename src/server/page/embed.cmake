# Writes the page's files, and the library that reads markdown, into a header.

find_file(MOERUN_MARKDOWN_IT markdown-it.js PATHS /usr/share/javascript/markdown-it
  DOC "markdown-it's bundle for browsers")

set(MOERUN_PAGE_FILES "")
function(moerun_embed name text)
  set(MOERUN_PAGE_FILES "${MOERUN_PAGE_FILES}{\"${name}\", R\"page(${text})page\"sv},\n" PARENT_SCOPE)
endfunction()

foreach(name index.html style.css api.js chat.js markdown.js messages.js storage.js)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/${name})
  file(READ ${CMAKE_CURRENT_LIST_DIR}/${name} text)
  moerun_embed(${name} "${text}")
endforeach()

set(text "")
if(MOERUN_MARKDOWN_IT)
  file(READ ${MOERUN_MARKDOWN_IT} text)
endif()
# Debian's node-markdown-it has a stub of that name, for Node alone.
if(NOT text MATCHES "markdownit")
  message(WARNING "The chat page will show markdown as plain text. Install Debian's "
    "libjs-markdown-it, or set MOERUN_MARKDOWN_IT to a copy of markdown-it.js.")
  set(text "")
endif()
moerun_embed(markdown-it.js "${text}")

configure_file(${CMAKE_CURRENT_LIST_DIR}/files.h.in
  ${PROJECT_BINARY_DIR}/generated/server/page/files.h @ONLY)
