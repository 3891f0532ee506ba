moerun_program(moe_layer SOURCES moe_layer.cpp LINKS moerun_engine)
