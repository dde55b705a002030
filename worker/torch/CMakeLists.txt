find_package(ZLIB REQUIRED)

add_library(shardstep_torch STATIC
  distributed_optimizer.cc embedding.cc local_optimizer.cc optimizer_translator.cc remote_module.cc
  remote_values.cc safetensors_io.cc serve.cc torch_model.cc)
add_library(shardstep::torch ALIAS shardstep_torch)
target_include_directories(shardstep_torch PUBLIC include)
target_link_libraries(shardstep_torch
  PUBLIC ${core_for_torch} ${storage_for_torch} LibTorch::LibTorch
  PRIVATE ${CMAKE_DL_LIBS} $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# LibTorch's include folder has a newer fmt than the system's, and no library for it.
target_compile_definitions(shardstep_torch PUBLIC FMT_HEADER_ONLY)
allow_unity_warnings(shardstep_torch)

# The parts of the trainer that need no LibTorch, which deploy/bundle.sh ships compiled.
add_library(shardstep_trainer_io STATIC trainer/idx.cc trainer/main.cc trainer/reporter.cc)
target_link_libraries(shardstep_trainer_io
  PUBLIC ${core_for_torch} PRIVATE ${program_for_torch} nlohmann_json::nlohmann_json ZLIB::ZLIB)

add_executable(shardstep-worker
  trainer/device_choice.cc trainer/image_task.cc trainer/script_task.cc trainer/text_task.cc
  trainer/train.cc)
target_link_libraries(shardstep-worker PRIVATE
  shardstep_torch shardstep_trainer_io)
set_target_properties(shardstep-worker PROPERTIES LOADS_TORCH_CUDA ON)
