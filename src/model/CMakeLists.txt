moerun_library(moerun_model
  SOURCES
    builder.cpp builder_mixers.cpp calibration.cpp facts.cpp load.cpp mlx_view.cpp rope.cpp
    row_view.cpp
    families/gpt_oss.cpp families/granite.cpp families/lfm2_moe.cpp families/llama.cpp
    families/llama4.cpp families/mixtral.cpp families/phimoe.cpp families/qwen.cpp
    families/qwen3_5_moe.cpp families/qwen3_moe.cpp
  LINKS moerun_checkpoint)
