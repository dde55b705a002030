add_executable(shardstep
  job_survey.cc jobs.cc keygen.cc main.cc
  run/child_process.cc run/job_resilience.cc run/process_tree.cc run/run.cc run/supervisor.cc
  move/checkpoint_copy.cc move/move.cc move/move_holder.cc move/parties.cc
  status/status.cc status/status_report.cc status/status_text.cc
  doctor/doctor.cc doctor/host_checks.cc doctor/link_rate.cc doctor/python_checks.cc
  doctor/server_checks.cc)
target_link_libraries(shardstep PRIVATE
  shardstep_server shardstep_program nlohmann_json::nlohmann_json)
target_compile_definitions(shardstep PRIVATE SHARDSTEP_VERSION="${PROJECT_VERSION}")
