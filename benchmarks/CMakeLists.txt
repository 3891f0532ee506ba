moerun_program(moe_layer SOURCES moe_layer.cpp LINKS moerun_bench)
moerun_program(chat_prompt SOURCES chat_prompt.cpp LINKS moerun_chat)
moerun_program(text_growth SOURCES text_growth.cpp LINKS moerun_chat)
