moerun_library(moerun_engine
  SOURCES cache_pool.cpp capacity.cpp constraint.cpp draft_choice.cpp draft_costs.cpp
          draft_planner.cpp drafter.cpp ngram_drafter.cpp
          engine.cpp job.cpp memory_budget.cpp
          placement.cpp prefix_tree.cpp scheduler.cpp sequence.cpp sequence_cache.cpp step_plan.cpp
          teacher_forcing.cpp
  LINKS moerun_backend)
