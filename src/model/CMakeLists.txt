moerun_library(moerun_model JOINED
  SOURCES
    builder.cpp builder_mixers.cpp builder_streams.cpp calibration.cpp facts.cpp load.cpp
    mlx_view.cpp rope.cpp row_view.cpp
    families/gemma4.cpp families/glm4_moe.cpp families/gpt_oss.cpp families/granite.cpp
    families/lfm2_moe.cpp families/llama.cpp families/llama4.cpp families/minimax_m2.cpp
    families/mixtral.cpp families/nemotron_h.cpp families/phimoe.cpp families/qwen.cpp
    families/qwen_hybrids.cpp
  LINKS moerun_checkpoint)
