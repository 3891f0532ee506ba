moerun_program(moe_layer SOURCES moe_layer.cpp LINKS moerun_engine)
moerun_program(chat_prompt SOURCES chat_prompt.cpp LINKS moerun_chat)
