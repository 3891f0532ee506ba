add_subdirectory(jinja)
