moerun_library(moerun_engine
  SOURCES benchmark.cpp block_timer.cpp cache_pool.cpp capacity.cpp engine.cpp generation_config.cpp
          job.cpp logprobs.cpp prefix_tree.cpp scheduler.cpp sequence.cpp
          sequence_cache.cpp step_plan.cpp teacher_forcing.cpp tuner.cpp
  LINKS moerun_backend)
