moerun_library(moerun_model
  SOURCES
    builder.cpp description.cpp load.cpp rope.cpp
    families/gpt_oss.cpp families/granitemoe.cpp families/llama.cpp families/mixtral.cpp
    families/qwen3_moe.cpp
  LINKS moerun_checkpoint)
