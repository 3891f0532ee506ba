moerun_program(locate_model SOURCES locate_model.cpp LINKS moerun_hub)
