moerun_test(engine_test
  SOURCES accounting_test.cpp conversation_test.cpp draft_test.cpp engine_test.cpp
          generation_config_test.cpp placement_test.cpp probe_test.cpp repeat_test.cpp reuse_test.cpp
          shared_engine_test.cpp
  LINKS moerun_runner rapidcheck)
set_source_files_properties(placement_test.cpp PROPERTIES
  COMPILE_DEFINITIONS $<TARGET_PROPERTY:moerun_gpu,COMPILE_DEFINITIONS>)

moerun_test(families_test SOURCES families_test.cpp LINKS family_cases moerun_engine)
