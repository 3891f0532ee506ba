moerun_library(moerun_bench SOURCES benchmark.cpp block_timer.cpp tuner.cpp LINKS moerun_engine)
