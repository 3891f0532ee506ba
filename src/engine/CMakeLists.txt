moerun_library(moerun_engine
  SOURCES cache_pool.cpp capacity.cpp engine.cpp job.cpp logprobs.cpp prefix_tree.cpp scheduler.cpp
          sequence.cpp sequence_cache.cpp step_plan.cpp teacher_forcing.cpp
  LINKS moerun_backend)
