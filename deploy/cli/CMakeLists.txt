add_executable(shardstep
  child_process.cc job_survey.cc jobs.cc keygen.cc main.cc move.cc
  move_holder.cc process_tree.cc run.cc status.cc supervisor.cc
  doctor/doctor.cc doctor/host_checks.cc doctor/link_rate.cc doctor/python_checks.cc
  doctor/server_checks.cc)
target_link_libraries(shardstep PRIVATE
  shardstep_server shardstep_program nlohmann_json::nlohmann_json)
